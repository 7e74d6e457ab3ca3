"""Writes checkpoints behind training's back."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from bytelatent.checkpoint import checksums
from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.checkpoint.staging import Staging
from bytelatent.checkpoint.store import CheckpointStore, Manifest
from bytelatent.checkpoint.tensors import write_tensors
from bytelatent.core.errors import UserError
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.system.display import abridged
from bytelatent.system.files import write_file
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Saver:
    """Every rank has one. One save runs at a time, so the host holds one copy of the shards."""

    def __init__(
        self,
        store: CheckpointStore,
        config: CheckpointConfig,
        tokenizer: Tokenizer,
        group: dist.ProcessGroup | None = None,
        carried: bytes | None = None,
    ) -> None:
        self.store, self.config, self._carried = store, config, carried
        self._tokenizer, self._group = tokenizer, group
        self._is_main = group is None or group.rank() == 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._staging = Staging()
        self._pending: Future[None] | None = None
        self._pruning: Future[None] | None = None
        self._spared: set[int] = set()

    def start(
        self, manifest: Manifest, tensors: dict[str, Tensor], data: dict[str, Any], evaluate: bool
    ) -> None:
        """Returns once the tensors are copied, and training may change them again."""
        self.wait()
        copies = self._staging.copy(tensors)
        self._pending = self._thread.submit(self._write, manifest, copies, data, evaluate)

    def wait(self) -> None:
        """Raises what the last save raised."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def check(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def prune(self) -> None:
        """For rank 0, once an evaluation has released its checkpoint. It follows any save."""
        self._pruning = self._thread.submit(self._prune)

    def close(self) -> None:
        if self._pruning is not None:
            self._pruning.result()
        self.wait()
        self._staging.release()

    def _prune(self) -> None:
        try:
            spared = self.store.prune(self.config)
        except OSError as error:
            logger.warning("Could not delete an old checkpoint: %s", error)
            return
        for step in spared.keys() - self._spared:
            logger.warning(
                "%s is not deleted, since it holds files that the run does not know as its own: %s",
                *(self.store[step].path, abridged(spared[step])),
            )
        self._spared = set(spared)

    def _checksums_of_all_ranks(self, folder: Path) -> checksums.Checksums:
        """Each reads the files that it has just written, and so still has in memory."""
        if self._group is None:
            return checksums.measure(folder, folder.glob("*.distcp"))
        mine = checksums.measure(folder, folder.glob(f"__{self._group.rank()}_*.distcp"))
        shares: list[Any] = [None] * self._group.size()
        dist.all_gather_object(shares, mine, group=self._group)
        return {name: entry for share in shares for name, entry in share.items()}

    def _write(
        self, manifest: Manifest, tensors: dict[str, Tensor], data: dict[str, Any], evaluate: bool
    ) -> None:
        unfinished = self.store.unfinished(manifest.step)
        try:
            write_tensors(tensors, unfinished.path, self._group)
            shards = self._checksums_of_all_ranks(unfinished.path)
            if self._is_main:
                if self._carried:
                    write_file(unfinished.carried_file, self._carried)
                unfinished.describe(manifest, self._tokenizer, data, shards)
                if evaluate:
                    unfinished.evaluation_mark.touch()
                self.store.commit(manifest.step)
                RunFolder(self.store.path.parent).note_save(manifest.step)
        except OSError as error:
            if self._is_main:
                with suppress(OSError):
                    self.store.discard_unfinished(manifest.step)
            raise UserError(
                f"Could not save step {manifest.step} in {self.store.path}: {error}. Earlier "
                "checkpoints are intact: make room or mend the disk, and run the command again."
            ) from error
        if self._is_main:
            logger.info("Saved %s", self.store[manifest.step].path)
            self._prune()
