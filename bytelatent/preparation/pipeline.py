"""A whole preparation, as each of its processes goes through it."""

import logging
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.bpe import train_bpe
from bytelatent.data.corpus import config_tokenizer
from bytelatent.data.formats.reading import Skipped
from bytelatent.data.sources import MARKER_KEY
from bytelatent.data.tokenizers import Tokenizer, load_tokenizer
from bytelatent.preparation.config import NewTokenizerConfig, PreparationConfig
from bytelatent.preparation.inputs import PRESETS, download, list_inputs, name_of
from bytelatent.preparation.litter import clearing_up_on_failure
from bytelatent.preparation.marking import Marker
from bytelatent.preparation.source import SourceJob
from bytelatent.preparation.tasks import share
from bytelatent.system.files import write_file

logger = logging.getLogger(__name__)

_CALIBRATION_BYTES = 2**20
_TOKENIZERS = {"llama3": "hf://meta-llama/Meta-Llama-3-8B/original/tokenizer.model"}


@dataclass(frozen=True)
class Preparation:
    config: PreparationConfig
    jobs: Sequence[SourceJob]

    @classmethod
    def plan(cls, config: PreparationConfig) -> "Preparation":
        """Lists the files and checks the rest, once for all processes."""
        names = list(map(name_of, config.sources))
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(
                f"Two sources would be named {twice[0]}. Prepare them into two root_dirs."
            )
        if config.new_tokenizer is None:
            config_tokenizer(config.tokenizer)
        elif Path(config.new_tokenizer.path).expanduser().exists():
            ranks = config_tokenizer(config.final_tokenizer).vocab_size - 256
            logger.warning(
                "%s exists, with %d tokens, and is kept.", config.new_tokenizer.path, ranks
            )
        root = Path(config.root_dir).expanduser().resolve()
        for name, source in zip(names, config.sources, strict=True):
            if source not in PRESETS and (root / name).is_relative_to(
                Path(source).expanduser().resolve()
            ):
                raise UserError(
                    f"{root / name} would lie in its own source. Choose another root_dir."
                )
        jobs = [
            SourceJob(name, list_inputs(source, config.max_files, config.seed), config)
            for name, source in zip(names, config.sources, strict=True)
        ]
        for job in jobs:
            if job.summary() is None and (job.work / "indexes").exists():
                shutil.rmtree(job.work)  # it was finished once, and its result has been deleted
        _warn_of_stale_work(jobs)
        return cls(config, jobs)

    def clearing_up_on_failure(self) -> AbstractContextManager[None]:
        """For the process that starts all others, and so knows when they have ended."""
        new = self.config.new_tokenizer
        tokenizers = [Path(new.path).expanduser().absolute()] if new else []
        return clearing_up_on_failure([job.work for job in self.jobs], tokenizers)

    def run(self, marker: Marker | None = None) -> None:
        """Any number of processes may call this, at the same time or one after another."""
        try:
            if (new := self.config.new_tokenizer) and new.fetch:
                self._make_tokenizer(new)
            for job in self.jobs:
                job.read()
            if new:
                self._make_tokenizer(new)
            tokenizer = config_tokenizer(self.config.final_tokenizer)
            marker = marker and self._calibrated(marker, tokenizer)
            for job in self.jobs:
                job.write(tokenizer, marker)
                job.clean_up()
        except UserError as error:  # the readers name the keys as training has them
            raise UserError(re.sub(r"\bdata\.(?=max_|text_)", "", str(error))) from None
        except OSError as error:
            raise UserError(
                f"Cannot write {error.filename or self.config.root_dir}: {error.strerror}. "
                "Mend that, and the same command goes on."
            ) from None

    def _calibrated(self, marker: Marker, tokenizer: Tokenizer) -> Marker:
        """One threshold for all sources, which one process finds."""
        config = self.config
        if not marker.needs_threshold:
            return marker
        for summary in filter(None, (job.summary() for job in self.jobs)):
            return marker.with_threshold(summary[MARKER_KEY]["threshold"])

        def find(_: Path) -> float | None:
            size, edges = _CALIBRATION_BYTES // len(self.jobs), (config.add_bos, config.add_eos)
            texts = (text[:size] for job in self.jobs for text in job.sample(size))
            return marker.threshold_for([tokenizer.encode_document(text, *edges) for text in texts])

        purpose = derive_seed(0, repr(marker.description), *(job.plan for job in self.jobs))
        [threshold] = share([find], self.jobs[0].work / f"threshold-{purpose:x}")
        return marker.with_threshold(threshold)

    def _make_tokenizer(self, config: NewTokenizerConfig) -> None:
        path = Path(config.path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock")
        try:
            with FileLock(lock):
                if path.exists():
                    load_tokenizer("tiktoken", path)
                elif config.fetch:
                    write_file(path, _fetch_tokenizer(config.fetch))
                else:
                    logger.info("Training %s", path)
                    size = config.sample_mb * 1e6 / len(self.jobs)
                    texts = (text for job in self.jobs for text in job.sample(size))
                    write_file(path, train_bpe(texts, config.ranks or 0))
        finally:
            # The lock only saves work: any process would write the same file, and write it whole.
            lock.unlink(missing_ok=True)

    def print_summary(self, console: Console) -> None:
        table = Table("source", "documents", "held out", "bytes", "tokens", "tokenizer", box=None)
        for job in self.jobs:
            if summary := job.summary():
                documents, held_out, size, tokens = (
                    f"{summary[key]:,}" for key in ("documents", "held_out", "bytes", "tokens")
                )
                tokens = tokens if summary["tokens_are_exact"] else f"about {tokens}"
                table.add_row(
                    Text(job.name), documents, held_out, size, tokens, summary["tokenizer"]["name"]
                )
                counts = {"headers": summary.get("repeated_headers", 0), **summary["skipped"]}
                if skipped := Skipped(**counts):
                    logger.warning("%s: skipped %s", job.name, skipped)
        if self.jobs:
            console.print(table)
            logger.info("Train on them with data.root_dir=%s", self.jobs[0].out.parent)
        if self.jobs and (marker := (self.jobs[0].summary() or {}).get(MARKER_KEY)):
            logger.info("Patched by the rule %(rule)s, with the threshold %(threshold)s.", marker)
        if self.config.new_tokenizer:
            logger.info("The tokenizer is %s", self.config.new_tokenizer.path)


def _fetch_tokenizer(origin: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        download(_TOKENIZERS.get(origin, origin), file := Path(folder, "tokenizer.model"))
        try:
            load_tokenizer("tiktoken", file)
        except UserError:
            raise UserError(f"{origin} is not a tiktoken file. Fetch another.") from None
        return file.read_bytes()


def _warn_of_stale_work(jobs: Sequence[SourceJob]) -> None:
    current = {job.name: job.work for job in jobs}
    for work in sorted(jobs[0].work.parent.glob(f"*-{'?' * 12}")) if jobs else ():
        if current.get(work.name[:-13], work) != work and any(work.glob("piles/*/*.keys")):
            logger.warning("%s is left from other settings, and can be deleted.", work)
