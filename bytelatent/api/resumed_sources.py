"""Finds the sources of a resumed run that have new names and the same contents."""

from collections.abc import Mapping
from typing import Any

from bytelatent.checkpoint.store import Checkpoint
from bytelatent.data.config import DataConfig
from bytelatent.data.corpus import Corpus
from bytelatent.data.examples.plan import Plan
from bytelatent.data.examples.resuming import continued
from bytelatent.data.position import contents_of
from bytelatent.data.renaming import find_renamed


def renamed_texts(
    checkpoint: Checkpoint, data: DataConfig, corpus: Corpus, vocab_size: int | None
) -> dict[str, str]:
    """Old name -> new name. Nothing is indexed unless one name has gone and another has come."""
    old_names, new_names = set(_names_in(checkpoint.manifest.config["data"])), {*data.source_names}
    if old_names <= new_names or new_names <= old_names:
        return {}
    then = checkpoint.data_state().get("contents", {})
    return find_renamed(then, contents_of(corpus.training(vocab_size)))


def renamed_examples(
    checkpoint: Checkpoint, data: DataConfig, plan: Plan
) -> tuple[Plan, dict[str, str]]:
    """Also gives the plan in the order that the run began with."""
    old_names = _names_in(checkpoint.manifest.config["data"])
    return continued(plan, checkpoint.data_state(), old_names, _names_in(data.model_dump()))


def _names_in(data: Mapping[str, Any]) -> list[str]:
    mixes = (data["sources"], *data.get("sources_after", {}).values())
    return list(dict.fromkeys(name for mix in mixes for name, weight in mix.items() if weight))
