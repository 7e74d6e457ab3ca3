"""Gives transformers the weights and the batches with which our trainer would start."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import bytelatent as bl
from bytelatent.core.shards import WeightSource
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.hf.weights import stacks
from bytelatent.run.preflight import preflight


def as_transformers(model: ModelConfig, source: WeightSource, **options: Any) -> Any:
    settings = write_settings(model)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), **options)
    for stack in stacks(FAMILIES[settings["model_type"]], model):
        regions = {name: tuple(slice(0, n) for n in shape) for name, shape in stack.parts.items()}
        ours = {name: source(name, region) for name, region in regions.items()}
        theirs.get_parameter(stack.name).data.copy_(stack.join(ours))
    return theirs


def llama_with_our_start(config: bl.RunConfig, device: torch.device) -> Any:
    model = preflight(config, ranks=1).manifest.model
    with torch.device("meta"):
        source = initial_values(Decoder(model), config.seed)
    llama = as_transformers(model, source).to(device)
    llama.config.use_cache = False
    return llama


def our_batches(config: bl.RunConfig, steps: int) -> list[bl.Batch]:
    run = preflight(config, ranks=1)
    data = run.config.data.model_copy(update={"load_async": False})
    source = PackedText(Mixture(data, run.corpus.training(), run.corpus.tokenizer, config.seed))
    return [batch for _ in range(steps) for batch in source.next_update()]
