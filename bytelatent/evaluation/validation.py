"""Loss and bits per byte on held-out documents."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from bytelatent.data.sources import Source
from bytelatent.generation.scoring import Request
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from bytelatent.pretrained.loading import working_apart

_DOCUMENTS_AT_ONCE = 256


class Validation(Protocol):
    @property
    def source(self) -> Source: ...

    def __call__(self, model: TextModel, limit: int | None, world: World) -> dict[str, float]:
        """Collective. Figures on the first `limit` of the source's held-out records."""


@dataclass(frozen=True)
class TextValidation:
    """Scores each document alone and whole. Ranks meet once, so their shares may be unequal."""

    source: Source

    def __call__(self, model: TextModel, limit: int | None, world: World) -> dict[str, float]:
        with world.together():
            documents = self.source.open_validation(model.decoder.vocab_size)
        mine: Counter[str] = Counter(nats=0, tokens=0, bytes=0)
        numbers = iter(range(len(documents))[:limit][world.data_rank :: world.layout.data])
        with working_apart(model.decoder, world):
            while batch := [documents[number] for number in islice(numbers, _DOCUMENTS_AT_ONCE)]:
                mine.update(measure(model, batch, self.source.config.add_eos))
        totals = world.sum_over_data(mine)
        return {
            "loss": totals["nats"] / max(1, totals["tokens"]),
            "bits_per_byte": totals["nats"] / math.log(2) / max(1, totals["bytes"]),
        }


def measure(model: TextModel, documents: list[Any], add_eos: bool) -> dict[str, Any]:
    tokenizer, requests, size = model.tokenizer, [], 0
    for document in documents:
        if isinstance(document, str):
            text, tokens = document, tokenizer.encode_document(document, False, add_eos)
        else:
            text = tokenizer.decode(tokens := document.tolist())
            tokens = tokens[tokens[:1] == [tokenizer.bos_id] :]
        requests.append(Request([model.start_id], tokens))
        size += len(text.encode(errors="surrogateescape"))
    return {
        "nats": -sum(score.log_prob for score in model.score(requests)),
        "tokens": sum(len(request.continuation) for request in requests),
        "bytes": size,
    }
