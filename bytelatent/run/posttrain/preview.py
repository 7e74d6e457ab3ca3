"""What `apps.train --preview` does."""

from rich.console import Console

from bytelatent.config.init_from import starting_tokenizer
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.corpus import Corpus
from bytelatent.posttrain.preview import print_preview
from bytelatent.reporting.logs import logging_to_console
from bytelatent.run.posttrain.resolving import recipe_of


def preview(config: RunConfig, count: int) -> None:
    console = Console(highlight=False)
    with logging_to_console(console):
        if config.objective.reads == "text":
            raise UserError("--preview shows post-training's examples. Add objective=sft, say.")
        corpus = Corpus.find(config.data, starting_tokenizer(config), chats=True)
        recipe = recipe_of(config, corpus.tokenizer)
        print_preview(recipe, recipe.plan(corpus.sources), count, console)
