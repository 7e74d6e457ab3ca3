"""torchtitan's own trainer at `large_lm`'s shape, for counting on the emulated GPU."""

import importlib.metadata
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

import bytelatent as bl

VERSION = "0.3.0"
INSTALL = (
    f"pip install --no-deps torchtitan=={VERSION} torchdata torch_checkpointing tyro "
    "docstring-parser typeguard einops spmd_types==0.2.3"
)


@dataclass(frozen=True)
class TitanSettings:
    """Blocks and loss are always compiled, nothing is recomputed, and AdamW is fused."""

    fuses_qkv: bool = False
    fuses_swiglu: bool = False
    complex_rope: bool = False
    flex_attention: bool = False
    loss_chunks: int = 0
    reshards_after_forward: bool = False


def is_installed() -> bool:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("torchtitan") == VERSION
    return False


def titan_update(ours: bl.RunConfig, settings: TitanSettings, folder: str) -> Callable[[], None]:
    """One unlogged update of the same model on the same batch, in the group that exists."""
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.trainer import Trainer

    loss = CrossEntropyLoss.Config(global_vocab_size=ours.model.vocab_size)
    if settings.loss_chunks:
        loss = ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=settings.loss_chunks)
    tokenizer, loader = _blank_data(ours.data.batch_size, ours.data.seq_len)
    config = Trainer.Config(
        model_spec=_llama(ours, settings),
        tokenizer=tokenizer,
        dataloader=loader,
        optimizer=default_adamw(),
        loss=loss,
        activation_checkpoint=None,
        dump_folder=folder,
    )
    config.training.local_batch_size = ours.data.batch_size
    config.training.global_batch_size = ours.data.rows_per_update
    config.training.seq_len = ours.data.seq_len
    config.training.disable_cuda_graphs = True  # The emulated GPU cannot replay one.
    config.compile.enable = True
    config.metrics.log_freq = 10**6
    config.debug.seed = 0
    policy = "default" if settings.reshards_after_forward else "never"
    config.parallelism.fsdp_reshard_after_forward = policy
    if settings.fuses_swiglu:
        config.override.imports = ["torchtitan.overrides.fused_swiglu.fused_swiglu"]

    # It does both of these itself when it starts the process group.
    os.environ["LOCAL_RANK"] = "0"
    torch.autograd.set_multithreading_enabled(False)
    trainer = Trainer(config)
    batches = trainer.batch_generator(trainer.dataloader)
    trainer.step = 1  # It always logs its first step.

    def update() -> None:
        trainer.step += 1
        trainer.train_step(batches)

    return update


def _llama(ours: bl.RunConfig, settings: TitanSettings) -> Any:
    """Its smallest Llama, with each size replaced by ours."""
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE

    shape, spec = ours.model, llama3.model_registry("debugmodel")
    model = spec.model
    model.dim = model.norm.normalized_shape = shape.dim
    model.tok_embeddings.embedding_dim = model.lm_head.in_features = shape.dim
    model.vocab_size = shape.vocab_size
    model.tok_embeddings.num_embeddings = model.lm_head.out_features = shape.vocab_size

    rope = ComplexRoPE if settings.complex_rope else CosSinRoPE
    model.layers = llama3._build_llama3_layers(
        n_layers=shape.n_layers,
        dim=shape.dim,
        n_heads=shape.n_heads,
        hidden_dim=shape.ffn_width,
        rope=rope.Config(
            dim=shape.head_width, max_seq_len=ours.data.seq_len, theta=shape.rope_theta
        ),
        fuse_qkv=settings.fuses_qkv,
        attn_backend="flex",
    )
    if not settings.flex_attention:
        for layer in model.layers:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return spec


def _blank_data(rows: int, length: int) -> tuple[Any, Any]:
    """The configs of a tokenizer that is never used, and of a loader that repeats one batch."""
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer

    class NoTokenizer(BaseTokenizer):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseTokenizer.Config):
            pass

        def __init__(self, config: Any, **unused: Any) -> None:
            super().__init__()

        encode = decode = get_vocab_size = None

    class OneBatch(BaseDataLoader):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, config: Any, **unused: Any) -> None:
            self._tokens = torch.zeros(rows, length, dtype=torch.int64)
            self._positions = torch.arange(length).repeat(rows, 1)

        def __iter__(self) -> Iterator[Any]:
            for _ in itertools.count():
                yield {"input": self._tokens, "positions": self._positions}, self._tokens

        state_dict = load_state_dict = None

    return NoTokenizer.Config(), OneBatch.Config()
