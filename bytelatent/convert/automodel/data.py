"""The sections that say what a run reads, in which batches, and for how long."""

import math
import re
from pathlib import Path, PurePosixPath

from bytelatent.convert.translation import Translation, as_number
from bytelatent.data.examples.shapes import READ
from bytelatent.data.hub_sets import ROOT

_KIND = "dataset._target_"
_RANDOM = ("MockIterableDataset", "build_unpacked_dataset")
_TOKENS = ("MegatronPretraining", "NanogptDataset")
_SQUAD, _COLUMNS = "make_squad_dataset", "ColumnMappedTextInstructionDataset"
_CHATS = ("ChatDataset", "make_agent_chat_dataset")
_EXAMPLES = ("HellaSwag", _SQUAD, _COLUMNS, f"{_COLUMNS.removesuffix('Dataset')}IterableDataset")
_PATHS = ("path_or_dataset_id", "path_or_dataset", "dataset_name", "path", "paths")
_LIMITS = ("dataset.num_samples_limit", "dataset.limit_dataset_samples")
_HUB_NAMES = {"rowan/hellaswag": "Rowan/hellaswag", "squad": "rajpurkar/squad"}
# Examples in the train split, from which the length of an epoch follows.
_SIZES = {"Rowan/hellaswag": 39_905, "rajpurkar/squad": 87_599}


def is_random(t: Translation) -> bool:
    return t.text(_KIND) in _RANDOM


def is_running_text(t: Translation) -> bool:
    """Whether every token is a target, as in pretraining."""
    return t.text(_KIND) in (*_RANDOM, *_TOKENS)


def translate(t: Translation, folder: Path) -> None:
    """`folder` holds the recipe."""
    t.copy("data.batch_size", "step_scheduler.local_batch_size", 1)
    t.copy("data.global_batch_size", "step_scheduler.global_batch_size", 32)
    if is_running_text(t):
        _running_text(t)
    else:
        _rows_of_examples(t)
        _source_of_examples(t)
        _wording(t, folder)
        _length(t)
        _part_of_a_source(t)
    _validation(t)


def steps_in_epochs(t: Translation) -> int | None:
    """Known only for Automodel's usual data sets, without packing."""
    names = list(t.ours.get("data.sources", {}))
    is_replaced = any(key.startswith("data.sources") for key in t.overrides)
    if is_replaced or t.ours.get("data.packing") or len(names) != 1 or names[0] not in _SIZES:
        return None
    epoch = math.ceil(_SIZES[names[0]] / t.size("data.global_batch_size"))
    return epoch * t.count("step_scheduler.num_epochs", 10)


def _running_text(t: Translation) -> None:
    length = t.first("dataset.seq_len", "dataset.seq_length", "dataset.max_sentence_len")
    t.copy("data.seq_len", length, 1024 if is_random(t) else 2048)
    if _is_packed(t):
        t.copy("data.seq_len", "packed_sequence.packed_sequence_size")
    t.skip("Running text always fills its rows.", "dataloader.collate_fn.pad_seq_len_divisible")
    t.ours.pop("data.pad_to_multiple", None)
    t.skip("Running text is always shuffled, by seed.", "dataloader.shuffle")
    t.skip("max_steps sets the length.", "step_scheduler.num_epochs")
    if "step_scheduler.max_steps" not in t:
        t.need("steps", "Running text has no epochs here.", "step_scheduler.max_steps")
    if is_random(t):
        t.put("data.root_dir", "embedded://corpus", _KIND)
        t.put("data.sources", {"python_code": 1}, _KIND)
        t.notes.append(
            "The embedded corpus stands in for random tokens, so only the speed compares."
        )
    elif t.text(_KIND) == "NanogptDataset":
        reason = "NanoGPT's files of tokens are not read, but the text that they came from is."
        _refuse_the_source(t, reason)
    else:
        _megatron_files(t)


def _megatron_files(t: Translation) -> None:
    words = t.words("dataset.paths")
    weights = as_number(words[::2])
    if len(words) % 2 == 0 and words and not any(isinstance(each, str) for each in weights):
        t.put("data.sources", dict(zip(words[1::2], weights, strict=True)), "dataset.paths", _KIND)
    elif len(words) != 1 or "*" in str(PurePosixPath(words[0]).parent):
        reason = "Only one prefix, a pattern in one folder, or prefixes with weights convert."
        t.need("data.sources", reason, "dataset.paths")
    elif "*" in words[0]:
        folder = str(PurePosixPath(words[0]).parent)
        t.put("data.sources", {folder: 1}, "dataset.paths", _KIND)
        t.notes.append(f"Every .bin and .idx in {folder} is read, and not only {words[0]}.")
    else:
        t.put("data.sources", {words[0]: 1}, "dataset.paths", _KIND)
    shares = as_number(re.split("[,/ ]+", t.text("dataset.split", "900,50,50")))
    t.put("data.split", shares, "dataset.split")


def _refuse_the_source(t: Translation, reason: str) -> None:
    t.need("data.sources", reason, _KIND)
    own = [key for key in t.theirs if key.startswith("dataset.") and not t.table.rule_of(key)]
    t.skip("It belongs to a data set that data.sources replaces.", *own)


def _is_packed(t: Translation) -> bool:
    return bool(t.number("packed_sequence.packed_sequence_size") > 0)


def _rows_of_examples(t: Translation) -> None:
    t.put("data.shuffle", t.is_on("dataloader.shuffle", True), "dataloader.shuffle")
    last_only = t.first("dataset.mask_history", "dataset.train_on_last_turn_only")
    if t.ours.get("objective.name") == "block_diffusion":
        t.skip("Block diffusion always supervises the last turn.", last_only)
    elif t.is_on(last_only):
        t.put("data.loss_on", "last", last_only)
    if t.is_on("dataset.filter_overlong"):
        t.put("data.overlong", "drop", "dataset.filter_overlong")
    packed = "packed_sequence.packed_sequence_size"
    t.put("data.packing", _is_packed(t), packed)
    if _is_packed(t):
        t.copy("data.seq_len", packed)
        t.ours.pop("data.pad_to_multiple", None)
        t.skip("Packed rows are full.", "dataloader.collate_fn.pad_seq_len_divisible")
    elif t.text(_KIND) == "HellaSwag":
        t.copy("data.seq_len", "dataset.seq_length", 320)  # more than its longest example
    else:
        t.copy("data.seq_len", "dataset.seq_length")
    cuts = str(t.theirs.get("dataset.truncation", False)).lower()
    is_short = t.text(_KIND) in ("HellaSwag", _SQUAD) and "dataset.seq_length" not in t
    if cuts in ("false", "do_not_truncate") and not (is_short or "data.overlong" in t.ours):
        t.notes.append("An example is cut at data.seq_len, where Automodel would leave it whole.")
    elif _is_packed(t) and 0 < t.number("dataset.seq_length") < t.number(packed):
        t.notes.append("An example may fill a packed row, where Automodel cuts it at seq_length.")


def _source_of_examples(t: Translation) -> None:
    key = t.first(*(f"dataset.{name}" for name in _PATHS))
    if any(t.is_refused(f"dataset.{name}") for name in _PATHS):  # The recipe leaves it open.
        return
    names = t.words(key) or (["squad"] if t.text(_KIND) == _SQUAD else [])
    if t.text(_KIND) not in (*_EXAMPLES, *_CHATS) or not names:
        kinds = ", ".join((*_EXAMPLES[:3], *_CHATS, _TOKENS[0]))
        _refuse_the_source(t, f"The data sets that convert are {kinds}, each with its path.")
        return
    names = [_HUB_NAMES.get(name, name) for name in names]
    if all(re.fullmatch(r"[\w-]+/[\w.-]+(?<!json)(?<!jsonl)(?<!parquet)", each) for each in names):
        t.put("data.root_dir", ROOT, key)
        names = [f"{name}/{t.text('dataset.name')}".rstrip("/") for name in names]
        if not re.fullmatch(r"train(_\w+)?(\[.*\])?", t.text("dataset.split", "train")):
            t.need("data.sources", "A hub set is trained on its train split.", "dataset.split")
    t.put("data.sources", dict.fromkeys(names, 1), key, _KIND, "dataset.name", "dataset.split")
    for column in [key for key in t.theirs if key.startswith("dataset.column_mapping.")]:
        t.skip("A record's fields tell its shape.", column)
        if t.text(column).lower() not in READ:
            t.need("data.sources", f"No shape of record has a field {t.text(column)}.", column)


def _wording(t: Translation, folder: Path) -> None:
    kind, uses_template = t.text(_KIND), "dataset.use_hf_chat_template"
    is_a_prompt = t.text("dataset.column_mapping.question") == "prompt"
    if t.is_on(uses_template):
        t.put("data.prompts_as_chat", True, uses_template)
    if "dataset.chat_template" in t:
        _chat_template(t, folder)
    elif kind == _SQUAD or (kind.startswith("ColumnMapped") and not is_a_prompt):
        t.put("data.chat_template", "auto", _KIND)
    if kind == _SQUAD:
        t.notes.append(
            "SQuAD's question and context make a user's turn, without Automodel's "
            "'Context: ... Question: ... Answer: '."
        )
    elif kind.startswith("ColumnMapped") and not t.is_on(uses_template):
        ours = "joined with no space between them" if is_a_prompt else "the turns of a chat"
        t.notes.append(f"A question and its answer are {ours}. Automodel joins them by a space.")


def _chat_template(t: Translation, folder: Path) -> None:
    """It is the template itself, or a path from the root of the checkout."""
    key = "dataset.chat_template"
    template = t.text(key)
    if "{%" in template or "{{" in template:
        t.attach("data.chat_template", ".jinja", template, key)
        return
    places = [place / template for place in (Path.cwd(), folder, *folder.parents)]
    found = next((place for place in places if place.is_file()), None)
    t.put("data.chat_template", str(found or template), key)
    if found is None:
        t.notes.append(f"There is no {template} here. Set data.chat_template to where it is.")


def _length(t: Translation) -> None:
    """Automodel stops after max_steps or after num_epochs, whichever comes first."""
    epochs, most = "step_scheduler.num_epochs", "step_scheduler.max_steps"
    if most not in t:
        t.copy("epochs", epochs, 10)
    elif (steps := steps_in_epochs(t)) is None:
        t.skip("max_steps sets the length, even past these epochs.", epochs)
        if epochs in t:
            t.notes.append(
                f"The run takes all its steps. Automodel would stop sooner if {t.count(epochs)} "
                "epoch(s) took fewer: in that case, set epochs."
            )
    elif steps < t.count(most):
        t.put("steps", steps, epochs, most)
    else:
        t.skip("max_steps ends the run first.", epochs)


def _part_of_a_source(t: Translation) -> None:
    """A source is read whole, which is as good as its first part if the run repeats no example."""
    split = t.text("dataset.split")
    if "[" in split:
        key, match = "dataset.split", re.search(r"\[0?:(\d+)\]", split)
        size = int(match[1]) if match else 0
    elif (key := t.first(*_LIMITS)) in t:
        size = t.count(key)
    else:
        return
    taken = t.size("steps", 0) * t.size("data.global_batch_size")
    if "data.sources" in t.overrides or not 0 < taken <= size or _is_packed(t):
        reason = "A source is read whole, and the recipe takes a part. Save that as a file."
        t.need("data.sources", reason, key)
    elif t.ours["data.shuffle"]:
        t.skip("The run takes fewer examples than this.", key)
        t.notes.append(f"The run draws its {taken:,} examples from all, not from {size:,} of them.")
    else:
        t.skip("The run ends before it has read so many examples.", key)


def _validation(t: Translation) -> None:
    validates = "validation_dataset._target_" in t and not is_random(t)
    t.put("eval.enabled", validates, "validation_dataset._target_")
    trained, held_out = (
        " ".join(word for name in (*_PATHS, "name") for word in t.words(f"{section}.{name}"))
        for section in ("dataset", "validation_dataset")
    )
    split = "" if is_running_text(t) else t.text("validation_dataset.split")
    is_other_split = split and not re.fullmatch(r"(val|test)\w*", split)
    beside = re.sub(r"\btrain(?=\.\w+$)", "validation", trained)  # which a run finds by itself
    if held_out not in ("", trained, beside) or is_other_split:
        t.notes.append(
            "Validation uses the held-out split of data.sources, and not the recipe's "
            f"validation_dataset ({f'{held_out} {split}'.strip()})."
        )
