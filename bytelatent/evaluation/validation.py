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
    while texts := [documents[number] for number in islice(numbers, _DOCUMENTS_AT_ONCE)]:
        requests = [
            Request([model.start_id], model.tokenizer.encode_document(text, False, add_eos))
            for text in texts
        ]
        totals["nats"] -= sum(score.log_prob for score in model.score(requests))
        totals["tokens"] += sum(len(request.continuation) for request in requests)
        totals["bytes"] += sum(len(text.encode()) for text in texts)
    totals = world.sum_numbers(totals)
    figures = {
        "loss": totals["nats"] / max(1, totals["tokens"]),
        "bits_per_byte": totals["nats"] / math.log(2) / totals["bytes"],
    }
    return [
        {"task": f"validation/{source}", "metric": metric, "value": value}
        for metric, value in figures.items()
    ]
