"""Compares the examples that a checkpoint was saved with to those that are there now."""

from collections.abc import Mapping, Sequence
from itertools import islice, permutations
from typing import Any

from bytelatent.data.examples.plan import Plan, fingerprint_of
from bytelatent.data.renaming import Identities, announce, find_renamed, first_names_after

_MOST_PAIRINGS_TRIED = 5040  # All those of seven sources.


def continued(
    plan: Plan, saved: Mapping[str, Any], old_names: Sequence[str], new_names: Sequence[str]
) -> tuple[Plan, dict[str, str]]:
    """The plan in the checkpoint's order, and old name -> new name of each renamed source.

    The names are those of the checkpoint's config and of this one, in the order of their writing.
    """
    now = plan.contents
    now = {name: now[name] for name in new_names}
    then = saved.get("contents") or _recovered(saved.get("fingerprint"), old_names, now)
    renamed = find_renamed({name: then[name] for name in old_names if name in then}, now)
    announce(renamed)
    return plan.with_first_names(first_names_after(saved.get("first_names", {}), renamed)), renamed


def _recovered(fingerprint: str | None, old_names: Sequence[str], now: Identities) -> Identities:
    """The first release saved one hash of all sources, so new names are tried against it."""
    kept = {name: now[name] for name in old_names if name in now}
    gone = [name for name in old_names if name not in now]
    new = [identity for name, identity in now.items() if name not in kept]
    for pairing in islice(permutations(new, len(gone)), _MOST_PAIRINGS_TRIED):
        then = kept | dict(zip(gone, pairing, strict=True))
        if fingerprint_of(then[name] for name in sorted(then)) == fingerprint:
            return then
    return {}
