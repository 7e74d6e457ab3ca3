"""A run's position in its data: saved by lane, and carried over changes to the config."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data.lanes import LaneState, Mixture

logger = logging.getLogger(__name__)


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

    def to_json(self) -> dict[str, Any]:
        lanes = {f"lane {number}": asdict(state) for number, state in self.lanes.items()}
        counts = {"batches": self.batches, "rows": self.rows, "next_lane": self.next_lane}
        return counts | {"contents": self.contents, **lanes}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        lanes = {
            int(key.removeprefix("lane ")): LaneState(**state)
            for key, state in saved.items()
            if key.startswith("lane ")
        }
        return cls(
            saved["batches"], saved["rows"], saved["contents"], lanes, saved.get("next_lane", 0)
        )


def starting_position(mixture: Mixture, saved: Mapping[str, Any] | None) -> Position:
    """Of all lanes. Whatever has changed since `saved`, no document is read again within a pass."""
    old = Position.from_json(saved) if saved else Position(0, 0, {}, {})
    contents = {name: (len(each), each.fingerprint) for name, each in mixture.documents.items()}
    for name in sorted(contents.keys() & old.contents.keys()):
        if contents[name] != tuple(old.contents[name]):
            now, then = contents[name][0], old.contents[name][0]
            raise UserError(
                f"The source {name} has changed: it had {then} documents when the checkpoint was "
                f"saved, and has {'others' if now == then else now} now. Restore its files, add "
                "the new ones as another source, or start a run with a new name."
            )
    count, lanes = mixture.config.rows_per_update, {}
    for number, state in (old.lanes if len(old.lanes) == count else _new_lanes(old, count)).items():
        keeps_document = state.open_document and state.open_document[0] in contents
        lanes[number] = replace(
            state,
            cursors=dict.fromkeys(contents, number) | state.cursors,
            tokens=dict.fromkeys(contents, 0) | state.tokens,
            open_document=state.open_document if keeps_document else None,
        )
    return Position(old.batches, old.rows, old.contents | contents, lanes, old.next_lane % count)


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
