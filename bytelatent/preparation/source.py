"""One source's way from its input files to a folder of shards."""

import hashlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import orjson

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import ReadingConfig
from bytelatent.data.discovery import SUMMARY, SUMMARY_VERSION, find_files, read_summary
from bytelatent.data.formats.megatron import write_pair
from bytelatent.data.formats.reading import Skipped, read_texts
from bytelatent.data.indexes import Index, indexes_of
from bytelatent.data.sources import MARKER_KEY
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.preparation.config import PreparationConfig
from bytelatent.preparation.inputs import InputFile, local_copy
from bytelatent.preparation.marking import Marker
from bytelatent.preparation.shuffle import KEYS, Piles, even_cuts, keyed, write_piles
from bytelatent.preparation.tasks import share
from bytelatent.system.files import replacing, write_json

logger = logging.getLogger(__name__)

_TASK_BYTES, _TASK_FILES, _MOST_SHARDS = 2**26, 4096, 1024
_SHARD_BYTES = 256e6
_BYTES_TO_ESTIMATE_TOKENS_FROM = 2e6
# Of the config. The others do not change what is written.
_DECISIVE_KEYS = {
    *("text_field", "text_unit", "max_record_mb", "seed", "validation_documents", "shards"),
    "format",
}


@dataclass(frozen=True)
class SourceJob:
    """Every process that takes part calls the same methods, in the same order."""

    name: str
    inputs: list[InputFile]
    config: PreparationConfig

    @property
    def out(self) -> Path:
        return Path(self.config.root_dir).expanduser().absolute() / self.name

    @cached_property
    def plan(self) -> str:
        keys = _DECISIVE_KEYS.copy()
        if self.config.format == "megatron":
            keys |= {"tokenizer", "new_tokenizer", "add_bos", "add_eos"}
        if getattr(self.config, MARKER_KEY):
            keys.add(MARKER_KEY)
        facts = (SUMMARY_VERSION, self.inputs, self.config.model_dump_json(include=keys))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    @property
    def work(self) -> Path:
        return self.out.parent / ".prepare" / f"{self.name}-{self.plan}"

    def summary(self) -> dict[str, Any] | None:
        """Once it is finished. Refuses a folder that holds anything else."""
        if not os.path.lexists(self.out):
            return None
        if not (self.out / SUMMARY).exists():
            raise UserError(
                f"{self.out} exists, and apps.prepare did not make it. Choose another root_dir."
            )
        summary = read_summary(self.out)
        if summary.get("plan") != self.plan:
            raise self._outdated("was not prepared from these files with these settings")
        for name, size in summary["files"].items():
            if not (self.out / name).exists() or (self.out / name).stat().st_size != size:
                raise self._outdated(f"its {name} has changed since it was prepared")
        return summary

    def _outdated(self, cause: str) -> UserError:
        return UserError(
            f"{self.out} exists, but {cause}. Choose another root_dir, or delete it first."
        )

    @property
    def _reading_shards(self) -> ReadingConfig:
        """Escaping can make a record longer than it came."""
        usual = ReadingConfig()
        is_raised = self.config.max_record_mb > usual.max_record_mb
        return ReadingConfig(max_record_mb=6 * self.config.max_record_mb) if is_raised else usual

    @cached_property
    def _read(self) -> tuple[Piles, int, Skipped]:
        """The piles, their number of documents, and what was left out of them."""
        groups: list[list[int]] = [[]]
        size = 0
        for number, file in enumerate(self.inputs):
            if size >= _TASK_BYTES or len(groups[-1]) >= _TASK_FILES:
                groups.append([])
                size = 0
            groups[-1].append(number)
            size += file.size
        tasks = [partial(self._pile_up, group) for group in groups]
        results = share(tasks, self.work / "piles", f"{self.name}, reading")
        skipped = sum((Skipped(**result["skipped"]) for result in results), Skipped())
        skipped.check(self.config)
        if not (documents := sum(result["documents"] for result in results)):
            raise UserError(f"The source {self.name} has no text. Check its files.")
        paths = [self.work / pile for result in results for pile in result["piles"]]
        return Piles(paths, self.config.buffer_mb * 1e6), documents, skipped

    def _pile_up(self, numbers: list[int], folder: Path) -> dict[str, Any]:
        skipped, count = Skipped(), 0

        def documents() -> Iterator[tuple[int, bytes]]:
            nonlocal count
            for number in numbers:
                with local_copy(self.inputs[number].location, folder) as path:
                    texts = (text for text, _ in read_texts(path, self.config, skipped))
                    for document in keyed(texts, derive_seed(self.config.seed, "shuffle", number)):
                        count += 1
                        yield document

        piles = []
        for pile in write_piles(documents(), folder, self.config.buffer_mb * 1e6):
            piles.append(str(pile.relative_to(self.work)))
            if len(piles) % 16 == 0:
                logger.info("%s: %s documents into one task", self.name, f"{count:,}")
        return {"piles": piles, "documents": count, "skipped": asdict(skipped)}

    @cached_property
    def _first_training_key(self) -> int:
        piles, documents, _ = self._read
        held_out = min(self.config.validation_documents, max(documents // 20, documents > 1))
        return piles.key_after(held_out) if held_out else 0

    def read(self) -> None:
        if self.summary() is None:
            _ = self._read

    def sample(self, size: float) -> Iterator[str]:
        """About `size` bytes of training text."""
        if self.summary() is None:
            lines = self._read[0].lines(self._first_training_key, KEYS)
            texts: Iterator[str] = (orjson.loads(line)["text"] for line in lines)
        elif self.config.format == "jsonl":
            files = find_files(self.name, self.out)[0]
            texts = (
                text
                for file in files
                for text, _ in read_texts(file, self._reading_shards, Skipped())
            )
        else:
            raise UserError(
                f"{self.out} holds tokens already. Restore the tokenizer that made them."
            )
        while size > 0 and (text := next(texts, None)):
            size -= len(text)
            yield text

    def write(self, tokenizer: Tokenizer, marker: Marker | None = None) -> None:
        if self.summary() is None:
            shards = self._write_shards(tokenizer, marker)
            share([partial(self._finish, shards, tokenizer, marker)], self.work / "finish")
        if (self.summary() or {}).get("ids_of") not in (None, tokenizer.fingerprint):
            raise self._outdated("it holds the ids of another tokenizer")
        if marker and (self.summary() or {}).get(MARKER_KEY) != marker.description:
            raise self._outdated("it was patched with another entropy model or threshold")
        files = chain(*find_files(self.name, self.out))
        indexes = [index for file in files for index in indexes_of([file], self._reading_shards)]
        share([partial(_build, index) for index in indexes], self.work / "indexes")

    def _write_shards(self, tokenizer: Tokenizer, marker: Marker | None) -> list[dict[str, Any]]:
        def cuts(_: Path) -> list[int]:
            size = sum(path.stat().st_size for path in self._read[0].paths)
            count = self.config.shards or min(_MOST_SHARDS, math.ceil(size / _SHARD_BYTES))
            return [0, *even_cuts(self._first_training_key, KEYS, count)]

        [keys] = share([cuts], self.work / "cuts")  # once, since the piles go when all is done
        width = max(2, len(str(len(keys) - 3)))
        parts = ["val", *(f"chunk.{number:0{width}}" for number in range(len(keys) - 2))]
        tasks = [
            partial(self._write_shard, part, bounds, tokenizer, marker)
            for part, bounds in zip(parts, pairwise(keys), strict=True)
        ]
        maker = tokenizer.fingerprint[:8]
        maker += f"-{derive_seed(0, repr(marker.description)):x}" if marker else ""
        return share(tasks, self.work / "shards" / maker, f"{self.name}, writing")

    def _write_shard(
        self,
        part: str,
        bounds: tuple[int, int],
        tokenizer: Tokenizer,
        marker: Marker | None,
        folder: Path,
    ) -> dict[str, Any]:
        config, counts = (
            self.config,
            dict.fromkeys(("documents", "bytes", "tokens", "tokenized"), 0),
        )

        def documents(bytes_to_tokenize: float) -> Iterator[tuple[bytes, list[int]]]:
            for line in self._read[0].lines(*bounds):
                text, tokens = orjson.loads(line)["text"], []
                counts["documents"] += 1
                counts["bytes"] += len(text.encode())
                if counts["tokenized"] < bytes_to_tokenize:
                    tokens = tokenizer.encode_document(text, config.add_bos, config.add_eos)
                    counts["tokens"] += len(tokens)
                    counts["tokenized"] = counts["bytes"]
                yield line, tokens

        if config.format == "megatron":
            ids = (marker(tokens) if marker else tokens for _, tokens in documents(math.inf))
            write_pair(folder / f"{self.name}.{part}.idx", ids, tokenizer.vocab_size)
        else:
            with replacing(folder / f"{self.name}.{part}.jsonl") as file:
                file.writelines(line for line, _ in documents(_BYTES_TO_ESTIMATE_TOKENS_FROM))
        files = [str(path.relative_to(self.work)) for path in folder.iterdir()]
        return counts | {"files": files if counts["documents"] else []}

    def _finish(
        self, shards: list[dict[str, Any]], tokenizer: Tokenizer, marker: Marker | None, _: Path
    ) -> None:
        """The folder appears whole. A kill at any point leaves what the next try needs."""
        if self.summary() is None:
            unfinished = self.work / "draft"  # An earlier release may have left shards in it.
            unfinished.mkdir(exist_ok=True)
            for path in (self.work / file for shard in shards for file in shard["files"]):
                if path.exists():
                    path.rename(unfinished / path.name)
            tokens = sum(s["tokens"] * s["bytes"] / max(1, s["tokenized"]) for s in shards)
            # The first release reads this version too, and knows no count of headers in `skipped`.
            skipped = asdict(self._read[2])
            repeated_headers = skipped.pop("headers")
            summary = {
                "format_version": SUMMARY_VERSION,
                "plan": self.plan,
                "documents": sum(shard["documents"] for shard in shards[1:]),
                "held_out": shards[0]["documents"],
                "bytes": sum(shard["bytes"] for shard in shards),
                "tokens": round(tokens),
                "tokens_are_exact": all(shard["bytes"] == shard["tokenized"] for shard in shards),
                "tokenizer": self.config.final_tokenizer.model_dump(),
                "ids_of": tokenizer.fingerprint if self.config.format == "megatron" else None,
                MARKER_KEY: marker and marker.description,
                "skipped": skipped,
                "repeated_headers": repeated_headers,
                "files": {
                    path.name: path.stat().st_size
                    for path in sorted(unfinished.iterdir())
                    if path.name[0] != "."
                },
            }
            write_json(unfinished / SUMMARY, summary)
            unfinished.rename(self.out)

    def clean_up(self) -> None:
        """Leaves the tasks' small records, which a process that is late may still read."""
        for folder in self.work.glob("piles/*/"):
            shutil.rmtree(folder, ignore_errors=True)


def _build(index: Index, _: Path) -> None:
    index.build()
