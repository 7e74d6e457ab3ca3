"""The batch source of pretraining."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.data.config import DataConfig
from bytelatent.data.lanes import Mixture
from bytelatent.data.position import starting_position
from bytelatent.data.sources import MARK
from bytelatent.data.workers import Rows, Worker, pack


class PackedText:
    """Rows from the lanes whose number equals this rank, modulo the ranks."""

    def __init__(
        self,
        mixture: Mixture,
        rank: int = 0,
        ranks: int = 1,
        saved: dict[str, Any] | None = None,
        is_marked: bool = False,
    ) -> None:
        self._is_marked = is_marked
        self._config, self._position = mixture.config, starting_position(mixture, saved)
        self._mixture = replace(mixture, first_names=self._position.first_names)
        self._position.lanes = dict(sorted(self._position.lanes.items())[rank::ranks])
        self._packers: list[Worker | Generator[Rows, None, None]] = []

    def next_update(self) -> list[Batch]:
        rows: Rows = {}
        try:
            self._packers = self._packers or self._start_packers()
            for packer in self._packers:
                rows |= next(packer)
        except BaseException:
            self.close()  # they start again from what was consumed
            raise
        position, config = self._position, self._config
        due = config.lanes_after(position.batches, position.next_lane)
        mine = {lane: position.rows + number for number, lane in enumerate(due) if lane in rows}
        packed, row_ids = np.stack([rows[lane][0] for lane in mine]), np.array([*mine.values()])
        position.lanes = position.lanes | {lane: rows[lane][1] for lane in mine}
        position.batches, position.rows = position.batches + 1, position.rows + len(due)
        position.next_lane = (position.next_lane + len(due)) % config.rows_per_update
        parts = (
            np.split(each, len(packed) // self._config.batch_size) for each in (packed, row_ids)
        )
        batches = [_to_batch(self._config, *part) for part in zip(*parts, strict=True)]
        return list(map(_with_marks, batches)) if self._is_marked else batches

    def rows_taken(self) -> int:
        """By all ranks, for the latest update."""
        return self._config.rows_after(self._position.batches - 1)

    def _start_packers(self) -> list[Worker | Generator[Rows, None, None]]:
        config, lanes = self._config, list(self._position.lanes.items())
        done, first = self._position.batches, self._position.next_lane
        if not config.load_async:
            return [pack(self._mixture, dict(lanes), done, first)]
        count = min(config.num_workers, len(lanes))
        ahead = max(1, config.prefetch_size * config.batch_size // len(lanes))
        return [
            Worker(self._mixture, dict(lanes[i::count]), done, ahead, first) for i in range(count)
        ]

    def state(self) -> dict[str, Any]:
        return self._position.to_json(self._config.rows_per_update)

    def statistics(self) -> dict[str, float]:
        lanes, totals = self._position.lanes.values(), {}
        stride = self._config.rows_per_update
        for source, documents in self._mixture.documents.items():
            # The mean of all lanes' cursors starts at (stride - 1) / 2.
            opened = sum(lane.cursors[source] - (stride - 1) / 2 for lane in lanes) / stride
            totals[f"tokens/{source}"] = float(sum(lane.tokens[source] for lane in lanes))
            totals[f"passes/{source}"] = opened / len(documents)
        return totals

    def close(self) -> None:
        while self._packers:
            self._packers.pop().close()


def _to_batch(config: DataConfig, packed: NDArray[np.int32], row_ids: NDArray[np.int64]) -> Batch:
    """`packed` is [rows, 2, seq_len + n_views - 1]. In numpy, since torch's threads would go on
    spinning afterwards, on cores that the workers need."""

    def tensor(values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values.astype(np.int64, order="C"))

    views = sliding_window_view(packed[:, 0], config.seq_len, axis=1)  # [rows, n_views, seq_len]
    starts, shape = packed[:, 1, : config.seq_len + 1], (len(packed), config.seq_len)
    positions = np.broadcast_to(np.arange(config.seq_len), shape)
    weights, segment_ids = np.ones(shape, np.float32), None
    if config.doc_masking:
        segment_ids = tensor(starts[:, :-1].cumsum(1))
        positions = positions - np.maximum.accumulate(positions * starts[:, :-1], axis=1)
        weights -= starts[:, 1:]  # nothing in a document predicts the next one
    return Batch(
        tensor(views[:, 0]),
        tensor(views[:, 1]),
        torch.from_numpy(weights),
        tensor(positions),
        tensor(row_ids),
        segment_ids,
        extras={"later_targets": tensor(views[:, 2:])} if config.n_views > 2 else {},
    )


def _with_marks(batch: Batch) -> Batch:
    return replace(
        batch,
        tokens=batch.tokens % MARK,
        targets=batch.targets % MARK,
        extras={name: ids % MARK for name, ids in batch.extras.items()},
        model_inputs={"ends": batch.tokens >= MARK},
    )
