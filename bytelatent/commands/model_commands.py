"""What apps.generate and apps.export do. torch is imported as late as can be."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console

from bytelatent.commands import typed_input
from bytelatent.commands.prompts_file import PromptsFile
from bytelatent.config.commands import ExportCommand, GenerateCommand
from bytelatent.core.errors import UserError
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.streams import show_stream
from bytelatent.run.blt.pictures import picture_path, save_picture
from bytelatent.system.ranks import is_main_process
from bytelatent.system.silence import breaking_silence

logger = logging.getLogger(__name__)

_MINUTES_FOR_TYPING = 24 * 60


def generate(command: GenerateCommand) -> None:
    """Only the model's text goes to standard output."""
    console = Console(highlight=False, stderr=True)
    with logging_to_console(console, is_main_process()):
        stored = locate(command.model_path, command.data.tokenizer, command.weights)
        _ = stored.tokenizer  # a missing one fails before the weights are fetched
        if command.show_canvas and stored.model.network.gives_likelihoods:
            raise UserError("show_canvas is for block-diffusion models. Leave it out.")
        picture = picture_path(command.patches_out) if command.patches_out else None
        prompts = PromptsFile(command) if command.prompts_file else None
        if command.prompt is None and prompts is None:
            typed_input.read_input_as_text()

        from bytelatent.api.language_model import LanguageModel
        from bytelatent.parallel.world import World

        world = World.join(_MINUTES_FOR_TYPING)
        model = LanguageModel(stored, GeneratorConfig.among(command), world)
        sampling = command.model_dump(include={"seed", *Sampling.model_fields})
        if prompts:
            prompts.complete(partial(model.generate, **sampling), writes=world.is_main)
            return

        def typed(read: Callable[[], str], invitation: str) -> str:
            """Rank 0 reads for all."""
            if world.is_main and sys.stdin.isatty():
                console.print(invitation, end="", style="bold")
            text = world.gather(read() if world.is_main else "")[0]
            return typed_input.check_input(text, stored.tokenizer.name == "bytes")

        show = partial(show_stream, drafts=console if command.show_canvas else None)
        if not command.chat:
            if (prompt := command.prompt) is None:
                prompt = typed(sys.stdin.read, "Type the prompt, and end it with Ctrl-D.\n")
            if picture:
                model.patches("")  # fails now if it is to fail
            text = show(partial(model.stream, prompt, **sampling), opening=prompt)
            if picture and (found := model.patches(prompt + text)) and world.is_main:
                save_picture(found, picture)
            return
        chat = model.chat(system=command.system, history_turns=command.history_turns, **sampling)
        lines = filter(str.strip, iter(lambda: typed(sys.stdin.readline, "> "), ""))
        texts = (line.rstrip("\r\n") for line in lines)
        for text in texts if command.prompt is None else [command.prompt]:
            show(partial(chat.stream, text))


def export(command: ExportCommand) -> None:
    with logging_to_console(Console(highlight=False)), breaking_silence("exporting"):
        paths = [command.model_path] if isinstance(command.model_path, str) else command.model_path
        models = [locate(path, command.data.tokenizer, command.weights) for path in paths]
        out = Path(command.out).expanduser().absolute()
        if not command.merge and (len(models) > 1 or command.format == "checkpoint"):
            raise UserError("merge=false writes one run's adapters for PEFT. Leave it out.")

        from bytelatent.pretrained.averaging import mean_of
        from bytelatent.pretrained.export import export, export_adapters, export_checkpoint

        stored = mean_of(_with_their_mtp_modules(models))
        if command.format == "checkpoint":
            _warn_of_idle_keys(command, "format=checkpoint", {"dtype", "shard_gb", "verify"})
            export_checkpoint(stored, out)
        elif command.merge:
            export(stored, out, command.dtype, command.shard_gb * 1e9, command.verify)
        else:
            _warn_of_idle_keys(command, "merge=false", {"shard_gb", "verify"})
            export_adapters(stored, out, command.dtype)
        logger.info("Wrote %s", out)


def _with_their_mtp_modules(models: list[Pretrained]) -> list[Pretrained]:
    """A Hugging Face folder opens without those in its files, and an export should lose nothing."""
    whole = [each.with_mtp(sys.maxsize) for each in models]
    depths = {each.model.mtp.depth for each in whole}
    if len(depths) == 1:
        return whole
    logger.warning("The mean keeps only the %d MTP module(s) that all have.", min(depths))
    return [each.with_mtp(min(depths)) for each in models]


def _warn_of_idle_keys(command: ExportCommand, setting: str, keys: set[str]) -> None:
    for key in sorted(command.model_fields_set & keys):
        logger.warning("With %s, %s does nothing.", setting, key)
