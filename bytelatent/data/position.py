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
    rows: int
    """Rows consumed by all ranks together."""
    sizes: dict[str, int]
    """Documents in each source that was ever in the mix. A pass's order depends on the number."""
    shares: dict[str, float]
    lanes: dict[int, LaneState]

    def to_json(self) -> dict[str, Any]:
        lanes = {f"lane {number}": asdict(state) for number, state in self.lanes.items()}
        return {"rows": self.rows, "sizes": self.sizes, "shares": self.shares, **lanes}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Position":
        lanes = {
            int(key.removeprefix("lane ")): LaneState(**state)
            for key, state in saved.items()
            if key.startswith("lane ")
        }
        return cls(saved["rows"], saved["sizes"], saved["shares"], lanes)


def starting_position(mixture: Mixture, saved: Mapping[str, Any] | None) -> Position:
    """Of all lanes. Whatever has changed since `saved`, no document is read again within a pass."""
    old = Position.from_json(saved) if saved else Position(0, {}, {}, {})
    sizes = {name: len(documents) for name, documents in mixture.documents.items()}
    for name in sorted(sizes.keys() & old.sizes.keys()):
        if sizes[name] != old.sizes[name]:
            raise UserError(
                f"The source {name} had {old.sizes[name]} documents when the checkpoint was saved, "
                f"and has {sizes[name]} now, so its order is lost. Restore its files, add the new "
                "ones as another source, or start a run with a new name."
            )
    shares, count = mixture.config.shares, mixture.config.rows_per_update
    lanes = {}
    for number, state in (old.lanes if len(old.lanes) == count else _new_lanes(old, count)).items():
        keeps_clocks = state.clocks and shares == old.shares
        keeps_document = state.open_document and state.open_document[0] in shares
        lanes[number] = replace(
            state,
            cursors=dict.fromkeys(shares, number) | state.cursors,
            tokens=dict.fromkeys(shares, 0) | state.tokens,
            clocks=state.clocks if keeps_clocks else mixture.starting_clocks(number),
            open_document=state.open_document if keeps_document else None,
        )
    return Position(old.rows, old.sizes | sizes, shares, lanes)


def _new_lanes(old: Position, count: int) -> dict[int, LaneState]:
    """Another number of lanes, which go on from the furthest document that an old one reached."""
    firsts, tokens = {}, {}
    for source in old.sizes:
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
            clocks={},
            tokens=tokens if number == 0 else dict.fromkeys(tokens, 0),
        )
        for number in range(count)
    }
