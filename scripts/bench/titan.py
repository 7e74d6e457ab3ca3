"""torchtitan's Llama, of the last release that has SDPA. Later ones cannot train on a CPU."""

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F

import bytelatent as bl
from bytelatent.models.building import on_meta
from bytelatent.models.initial_values import initial_values
from bytelatent.pretrained.lingua_weights import THEIR_WORDS  # which torchtitan shares
from bytelatent.run.preflight import Preflight, preflight

VERSION = "0.2.2"
INSTALL = f"pip install --no-deps torchtitan=={VERSION} torchdata tyro docstring-parser typeguard"


def is_installed() -> bool:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("torchtitan") == VERSION
    return False


def model_arguments(run: Preflight) -> Any:
    code = importlib.import_module("torchtitan.models.llama3.model.args")
    sizes = {"dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "rope_theta"}
    return code.TransformerModelArgs(
        **run.manifest.model.model_dump(include=sizes),
        max_seq_len=run.config.data.seq_len,
        rope_scaling_args=code.RoPEScalingArgs(scaling_factor=1.0),
    )


def our_start(run: Preflight) -> Iterator[tuple[str, torch.Tensor]]:
    """Our initial weights, one at a time, under torchtitan's names."""
    ours = run.manifest.model
    shapes = on_meta(ours)
    source = initial_values(shapes, run.config.seed)
    for name, parameter in shapes.named_parameters():
        weight = source(name, tuple(slice(0, size) for size in parameter.shape))
        if name.endswith(("query.weight", "key.weight")):  # it rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, ours.head_width // 2)).transpose(1, 2)
        their_name = ".".join(THEIR_WORDS.get(word, word) for word in name.split("."))
        yield their_name, weight.reshape(parameter.shape)


def llama_with_our_start(config: bl.RunConfig) -> Any:
    """For a CPU, with each block compiled, as its trainer does."""
    # These packages' own code imports the whole trainer, and with it Triton.
    for package in ("torchtitan", "torchtitan.models", "torchtitan.models.llama3"):
        spec: Any = importlib.util.find_spec(package)
        sys.modules[package] = importlib.util.module_from_spec(spec)
    code = importlib.import_module("torchtitan.models.llama3.model.model")
    run = preflight(config, ranks=1)
    model = code.Transformer(model_arguments(run))
    for name, weight in our_start(run):
        model.get_parameter(name).data.copy_(weight)
    if run.manifest.model.weight_tying:
        model.output.weight = model.tok_embeddings.weight
    for block in model.layers.values():
        block.compile(fullgraph=True)
    return model


def loss(model: Any, batch: bl.Batch) -> torch.Tensor:
    return _cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())


_cross_entropy = torch.compile(lambda logits, targets: F.cross_entropy(logits, targets))
