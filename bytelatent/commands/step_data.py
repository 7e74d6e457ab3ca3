"""What apps.data does: it finds the batch of one step of a run."""

import json
import logging
from pathlib import Path

from rich.console import Console
from rich.text import Text

from bytelatent.checkpoint.branching import BranchPoint
from bytelatent.checkpoint.positions import DataPosition, PositionStore
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.commands import DataCommand
from bytelatent.config.keys import validate
from bytelatent.config.layouts import changed
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.corpus import Corpus
from bytelatent.data.examples.resuming import continued
from bytelatent.data.lanes import Mixture
from bytelatent.data.replay import Piece, SeenRow, replay
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.posttrain.preview import spelt
from bytelatent.reporting.logs import logging_to_console
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.system.display import printable
from bytelatent.system.long_tables import last_row, rows_from
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)


def show_step(run: str | Path, command: DataCommand) -> None:
    with logging_to_console(Console(highlight=False, stderr=True)):
        rows, tokenizer = rows_of_step(RunFolder.at(run), command)
    if command.as_json:
        described = [_as_json(row, tokenizer) for row in rows]
        print(json.dumps({"step": command.step, "rows": described}))
        return
    console = Console(highlight=False, soft_wrap=True)
    for row in rows:
        for source, document, tokens in row.pieces:
            place = f"document {document}" if isinstance(document, int) else document
            origin = f"{source}, {place}" if source else "a source that has left the mix"
            heading = f"-- step {command.step}, row {row.number}: {origin}, {len(tokens)} tokens"
            console.print(Text(printable(heading), "bold"))
            console.print(Text(spelt(tokens, tokenizer)))


def _as_json(row: SeenRow, tokenizer: Tokenizer) -> dict[str, object]:
    documents = [
        {"source": source, "document": document, "length": len(ids), "text": tokenizer.decode(ids)}
        for source, document, ids in row.pieces
    ]
    tokens = [token for piece in row.pieces for token in piece.tokens]
    return {"row": row.number, "tokens": tokens, "targets": row.targets, "documents": documents}


def rows_of_step(folder: RunFolder, command: DataCommand) -> tuple[list[SeenRow], Tokenizer]:
    if not folder.config.exists():
        raise UserError(f"{folder.path} is not a run folder: it has no config.yaml.")
    point = BranchPoint.kept_in(folder)
    if point and command.step <= point.manifest.step:
        if not point.parent_is_still_there(folder):
            raise UserError(
                f"Step {command.step} is the parent's, which was at {point.parent.path}. "
                "Name that run where it is now."
            )
        return rows_of_step(point.parent, command)

    position = _position_before(folder, command.step)
    config = validate(RunConfig, _reading_config(position))
    if config.objective.trains_on_own_samples:
        raise UserError(f"This run trains on its own rollouts. {folder.rollouts} has samples.")
    if command.root_dir:
        config = changed(config, {"data.root_dir": command.root_dir})
    corpus, updates = _corpus_of(folder, config), command.step - position.step
    if config.objective.reads == "text":
        documents = corpus.training(config.model.vocab_size, keeps_marks=True)
        mixture = Mixture(config.data, documents, corpus.tokenizer, config.seed)
        rows = replay(mixture, position.state, updates, command.rows, bool(corpus.marker))
    else:
        rows = _examples(config, corpus, position, updates)
        rows = [row for row in rows if command.rows is None or row.number in command.rows]
    if missing := set(command.rows or ()) - {row.number for row in rows}:
        raise UserError(f"Step {command.step} has no row {min(missing)}. Rows count from 0.")
    return rows, corpus.tokenizer


def _reading_config(position: DataPosition) -> dict[str, object]:
    """Only the sections that decide the batches."""
    return {key: position.config[key] for key in ("seed", "data", "objective", "model")}


def _position_before(folder: RunFolder, step: int) -> DataPosition:
    positions, store = PositionStore(folder.positions), CheckpointStore(folder.checkpoints)
    recorded, logged = positions.steps(), last_row(folder.metrics).get("step", 0)
    values = folder.read_config()
    # A run may have crashed in any step before its next row of metrics.
    known = max([logged, *store.steps(), *recorded])
    unlogged = 0 if folder.planned_end.exists() else values["logging"]["freq"]
    if step > min(known + unlogged, values["steps"]):
        raise UserError(f"{folder.path} has not reached step {step}: its last row is of {logged}.")
    if step > known:
        logger.warning("The run's records end at step %d. It may not have got to this one.", known)
    if earlier := [each for each in recorded if each < step]:
        return positions[earlier[-1]]
    return _position_without_records(folder, step)


def _position_without_records(folder: RunFolder, step: int) -> DataPosition:
    """Runs of earlier releases have only checkpoints, which do not tell of every change."""
    store = CheckpointStore(folder.checkpoints)
    start = max((each for each in store.steps() if each < step), default=0)
    later = next((store[each] for each in store.steps() if each >= step), None)
    end = later.manifest.step if later else last_row(folder.metrics).get("step", step)
    keys = {row["key"] for row in rows_from(folder.changes) if start < row["step"] <= end}
    has_other_order = any(key == "seed" or key.startswith("data.") for key in keys)
    if has_other_order or last_row(folder.metrics).get("rollbacks"):
        raise UserError(
            f"{folder.path} has no record of its data before step {step}, and a rollback or a "
            "change of its data may lie between that step and the checkpoint before it."
        )
    config = later.manifest.config if later else folder.read_config()
    return DataPosition(start, config, store[start].data_state() if start else {})


def _corpus_of(folder: RunFolder, config: RunConfig) -> Corpus:
    """A checkpoint's tokenizer is the one that the run used, wherever its files have gone."""
    newest, data = CheckpointStore(folder.checkpoints).newest(), config.data
    if newest:  # It has the run's template too.
        data = data.model_copy(update={"chat_template": None})
    return Corpus.find(
        data, newest.tokenizer() if newest else None, chats=config.objective.reads != "text"
    )


def _examples(
    config: RunConfig, corpus: Corpus, position: DataPosition, updates: int
) -> list[SeenRow]:
    plan, state = recipe_of(config, corpus.tokenizer).plan(corpus.sources), position.state
    if state:
        names = config.data.source_names
        plan, _ = continued(plan, state, names, names)
        if plan.fingerprint != state["fingerprint"]:
            raise UserError("The examples have changed since that step. Restore their files.")
    count = config.data.rows_per_update
    first = state.get("rows", 0) + (updates - 1) * count
    rows = []
    for number in range(count):
        pieces, targets = [], []
        for source, example in plan.keys_of(first + number):
            store = plan.sources[source].store
            cells = store[example].cells
            pieces.append(Piece(source, store.note(example)["place"], cells["token"].tolist()))
            targets += cells["target"].tolist()
        rows.append(SeenRow(number, pieces, targets))
    return rows
