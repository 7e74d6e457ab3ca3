"""Gives transformers the weights and the batches with which our trainer would start."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import bytelatent as bl
from bytelatent.api.preflight import preflight
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values

_OUR_NAMES = {
    "model.": "",
    "embed_tokens": "embedding",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "feed_forward_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "_proj": "",
}


def our_name(theirs: str) -> str:
    for old, new in _OUR_NAMES.items():
        theirs = theirs.replace(old, new)
    return theirs


def llama_settings(model: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": model.vocab_size,
        "hidden_size": model.dim,
        "intermediate_size": model.ffn_width,
        "num_hidden_layers": model.n_layers,
        "num_attention_heads": model.n_heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "rms_norm_eps": model.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "tie_word_embeddings": model.weight_tying,
        "max_position_embeddings": model.context_length,
        "use_cache": False,
    }


def llama_with_our_start(config: bl.RunConfig, device: torch.device) -> Any:
    model = preflight(config, ranks=1).manifest.model
    with torch.device("meta"):
        source = initial_values(Decoder(model), config.seed)
    with device:
        llama = LlamaForCausalLM(LlamaConfig(**llama_settings(model)))
    for name, parameter in llama.named_parameters():
        parameter.data.copy_(source(our_name(name), tuple(slice(0, n) for n in parameter.shape)))
    return llama


def our_batches(config: bl.RunConfig, steps: int) -> list[bl.Batch]:
    run = preflight(config, ranks=1)
    data = run.config.data.model_copy(update={"load_async": False})
    source = PackedText(Mixture(data, run.corpus.training(), run.corpus.tokenizer, config.seed))
    return [batch for _ in range(steps) for batch in source.next_update()]
