"""A small model of each kind that decodes in a way of its own."""

import torch

from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig

_LONG_ROPE = {"rope_type": "longrope", "factor": 8, "original_max_position_embeddings": 8}
_STACK = {"n_layers": 1, "n_heads": 2}
_WINDOWS = {"sliding_window": 4, "window_pattern": "SF"}
SHORTCUTS = {"value_embedding_every": 1, "residual_scalars": True, "smear": True, "bigram_rows": 53}

KINDS = {
    "grouped queries": {},
    "learned positions": {"positions": "learned", "n_kv_heads": 4},
    "windows": _WINDOWS,
    "borrowed keys": {"kv_share_factor": 2},
    "soft-capping": _WINDOWS | {"attention_softcap": 1.0},
    "sinks": _WINDOWS | {"attention_sinks": True, "attention_gate": True},
    "hybrid": {"mixers": ["gated_deltanet", "mamba2", "hawk", "attention"], "n_layers": 4},
    "shortcuts": SHORTCUTS,
    "alibi": {"positions": "alibi"},
    "latent attention and experts": {
        "mla": {"kv_rank": 14, "rope_dim": 4, "value_dim": 6},
        "n_kv_heads": None,
        "moe": {},
    },
    "longrope": {
        "rope_scaling": _LONG_ROPE | {"short_factor": [1, 1, 2, 2], "long_factor": [3, 5, 7, 9]}
    },
    "diffusion": _WINDOWS | {"diffusion": {"canvas_length": 4}},
    "capped diffusion": _WINDOWS | {"diffusion": {"canvas_length": 4}, "attention_softcap": 1.0},
    "blt": {
        "blt": {
            "encoder": _STACK,
            "latent": _STACK,
            "hash_rows": 11,
            "patcher": {"rule": "static", "patch_size": 3},
        }
    },
}


def small_model(kind, device="cpu", dtype=torch.float32, **settings):
    """With large weights and uneven norms, under which a wrong convention shows."""
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 48}
    config = ModelConfig(**sizes | {"vocab_size": 260, "max_seqlen": 512} | KINDS[kind] | settings)
    model, generator = on_meta(config).to_empty(device="cpu"), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_gain = name.endswith(("norm.weight", "_scale"))
        tensor.copy_(0.25 * torch.randn(tensor.shape, generator=generator) + is_gain)
    return model.eval().requires_grad_(False).to(device, dtype)
