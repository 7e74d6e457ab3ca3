"""Finds the sources of a resumed run that have new names and the same contents."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bytelatent.core.built_ins import RESOLVERS
from bytelatent.data.position import contents_of
from bytelatent.data.renaming import find_renamed
from bytelatent.run.preflight import Preflight


@RESOLVERS.register("pretraining")
def with_renamed_texts(run: Preflight) -> Preflight:
    """Nothing is indexed unless one name has gone and another has come."""
    if run.resumes is None:
        return run
    old_names = set(source_names_in(run.resumes.manifest.config["data"]))
    new_names = set(run.config.data.source_names)
    if old_names <= new_names or new_names <= old_names:
        return run
    then = run.resumes.data_state().get("contents", {})
    now = contents_of(run.corpus.training(run.manifest.model.vocab_size))
    return replace(run, renamed=find_renamed(then, now))


def source_names_in(data: Mapping[str, Any]) -> list[str]:
    """Takes the section `data` as a checkpoint has it."""
    mixes = (data["sources"], *data.get("sources_after", {}).values())
    return list(dict.fromkeys(name for mix in mixes for name, weight in mix.items() if weight))
