"""Loss and bits per byte on held-out documents."""

import math
from itertools import islice

from bytelatent.core.files import Row
from bytelatent.data.sources import Documents
from bytelatent.generation.scoring import Request
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World

_DOCUMENTS_AT_ONCE = 256


def validate(
    model: TextModel,
    source: str,
    documents: Documents,
    limit: int | None,
    add_eos: bool,
    world: World,
) -> list[Row]:
    """Scores each document alone and whole. Ranks meet once, so their shares may be unequal."""
    totals = {"nats": 0.0, "tokens": 0.0, "bytes": 0.0}
    numbers = iter(range(len(documents))[:limit][world.rank :: world.size])
    tokenizer = model.tokenizer
    while batch := [documents[number] for number in islice(numbers, _DOCUMENTS_AT_ONCE)]:
        requests = []
        for document in batch:
            if isinstance(document, str):
                text, tokens = document, tokenizer.encode_document(document, False, add_eos)
            else:
                text = tokenizer.decode(tokens := document.tolist())
                tokens = tokens[tokens[:1] == [tokenizer.bos_id] :]
            requests.append(Request([model.start_id], tokens))
            totals["tokens"] += len(tokens)
            totals["bytes"] += len(text.encode())
        totals["nats"] -= sum(score.log_prob for score in model.score(requests))
    totals = world.sum_numbers(totals)
    figures = {
        "loss": totals["nats"] / max(1, totals["tokens"]),
        "bits_per_byte": totals["nats"] / math.log(2) / max(1, totals["bytes"]),
    }
    return [
        {"task": f"validation/{source}", "metric": metric, "value": value}
        for metric, value in figures.items()
    ]
