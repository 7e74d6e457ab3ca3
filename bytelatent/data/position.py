"""A run's position in its data: saved by lane, and carried over changes to the config."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.lane_states import LaneState, pack_counters, unpack_counters
from bytelatent.data.lanes import Mixture
from bytelatent.data.renaming import announce, find_renamed, first_names_after, under_new_names
from bytelatent.data.sources import Documents

logger = logging.getLogger(__name__)

_VERSION = 2  # The first had none, and spelt out each lane's state.


@dataclass
class Position:
    batches: int
    """Global batches consumed."""
    rows: int
    """Rows consumed by all ranks together."""
    contents: dict[str, tuple[int, str]]
    """The documents and fingerprint of each source that was ever in the mix."""
    lanes: dict[int, LaneState]
    next_lane: int = 0
    """Which only a ramp-up moves."""
    first_names: dict[str, str] = field(default_factory=dict)
    """Of the sources that were renamed."""

    def to_json(self, all_lanes: int) -> dict[str, Any]:
        """A checkpoint holds the union of all ranks' keys."""
        sources = sorted(self.contents)
        saved: dict[str, Any] = {
            "version": _VERSION,
            "batches": self.batches,
            "rows": self.rows,
            "lanes": all_lanes,
            "next_lane": self.next_lane,
            "contents": self.contents,
            "first_names": self.first_names,
        }
        shares, mix = None, ""
        for number, state in self.lanes.items():
            if state.shares != shares:  # During a ramp-up, lanes may have seen different mixes.
                shares = state.shares
                mix = f"mix {derive_seed(0, repr(sorted(shares.items()))):x}"
                saved[mix] = shares
            saved[f"lane {number}"] = {
                "mix": mix,
                "counters": pack_counters(state, sources, all_lanes),
                "open_document": state.open_document,
                "overlap": state.overlap,
            }
        return saved

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        if saved.get("version", 1) > _VERSION:
            raise UserError("The checkpoint was saved by a later release. Upgrade bytelatent.")
        sources = sorted(saved["contents"])

        def unpacked(lane: dict[str, Any]) -> LaneState:
            if "version" not in saved:
                return LaneState(**lane)
            state = unpack_counters(lane["counters"], sources, saved[lane["mix"]], saved["lanes"])
            return replace(state, open_document=lane["open_document"], overlap=lane["overlap"])

        lanes = {
            int(key.removeprefix("lane ")): unpacked(lane)
            for key, lane in saved.items()
            if key.startswith("lane ")
        }
        counts = saved["batches"], saved["rows"]
        later_keys = saved.get("next_lane", 0), saved.get("first_names", {})
        return cls(*counts, saved["contents"], lanes, *later_keys)

    def with_names(self, renamed: Mapping[str, str]) -> "Position":
        return replace(
            self,
            contents=under_new_names(self.contents, renamed),
            lanes={number: lane.with_names(renamed) for number, lane in self.lanes.items()},
            first_names=first_names_after(self.first_names, renamed),
        )


def contents_of(documents: Mapping[str, Documents]) -> dict[str, tuple[int, str]]:
    return {name: (len(each), each.fingerprint) for name, each in documents.items()}


def starting_position(mixture: Mixture, saved: Mapping[str, Any] | None) -> Position:
    """Of all lanes. Whatever has changed since `saved`, no document is read again within a pass."""
    old = Position.from_json(saved) if saved else Position(0, 0, {}, {})
    contents = contents_of(mixture.documents)
    if renamed := find_renamed(old.contents, contents):
        announce(renamed)
        old = old.with_names(renamed)
    for name in sorted(contents.keys() & old.contents.keys()):
        if contents[name] != tuple(old.contents[name]):
            is_from_earlier_release = "version" not in (saved or {})
            raise _changed(name, old.contents[name][0], contents[name][0], is_from_earlier_release)
    count, lanes = mixture.config.rows_per_update, {}
    for number, state in (old.lanes if len(old.lanes) == count else _new_lanes(old, count)).items():
        keeps_document = state.open_document and state.open_document[0] in contents
        lanes[number] = replace(
            state,
            cursors=dict.fromkeys(contents, number) | state.cursors,
            tokens=dict.fromkeys(contents, 0) | state.tokens,
            open_document=state.open_document if keeps_document else None,
        )
    # Those in use come first, so that a new name goes to them before any that left long ago.
    known = contents | old.contents
    return replace(old, contents=known, lanes=lanes, next_lane=old.next_lane % count)


def _changed(name: str, then: int, now: int, is_from_earlier_release: bool) -> UserError:
    message = (
        f"The source {name} has changed: it had {then} documents when the checkpoint was "
        f"saved, and has {'others' if now == then else now} now. Restore its files, add "
        "the new ones as another source, or start a run with a new name."
    )
    if is_from_earlier_release:
        message += (
            "\nIf the files are as they were, the earlier release that saved the checkpoint "
            "misread them: it did not know CR line ends, or in CSV a repeated header or a space "
            "after each delimiter. To go on with a new pass over the documents as they are read "
            "now, give the source another name and add resume.accept_changes=true."
        )
    return UserError(message)


def _new_lanes(old: Position, count: int) -> dict[int, LaneState]:
    """Another number of lanes, which go on from the furthest document that an old one reached."""
    firsts, tokens = {}, {}
    for source in old.contents:
        cursors = [state.cursors[source] for state in old.lanes.values()]
        firsts[source] = max(cursors) - len(cursors) + 1
        tokens[source] = sum(state.tokens[source] for state in old.lanes.values())
        unread = sum(len(range(cursor, firsts[source], len(cursors))) for cursor in cursors)
        logger.warning(
            "The global batch has changed: this pass over %s leaves out %d document(s), "
            "and the ends of those that were open.",
            *(source, unread),
        )
    return {
        number: LaneState(
            cursors={source: first + number for source, first in firsts.items()},
            tokens=tokens if number == 0 else dict.fromkeys(tokens, 0),
        )
        for number in range(count)
    }
