"""The Byte Latent Transformer, with its entropy model."""

from collections.abc import Iterator

from bytelatent.models.blt.config import StackName
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.dense_families import LLAMA_LINKS
from bytelatent.pretrained.hf.family import LAYER, Dialect, Family, Link, Settings, links_in

OWN_PATCHER = "bytelatent_patcher"  # for the rules and settings that transformers lacks
_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "ffn_dim",
    "rms_norm_eps": "norm_eps",
}
# Their section -> our stack, and their default width, layers, heads, feed-forward and RoPE base.
_SECTIONS: dict[str, tuple[StackName | None, int, int, int, int | None, float]] = {
    "decoder_config": (None, 1024, 9, 16, 2816, 5e5),
    "encoder_config": ("encoder", 1024, 1, 16, None, 5e5),
    "global_config": ("latent", 2048, 25, 16, 5632, 5e5),
    "patcher_config": ("entropy", 768, 14, 12, 2048, 1e4),
}


class _FourNetworks(Dialect):
    def flatten(self, theirs: Settings) -> Settings:
        return theirs

    def caveats(self, theirs: Settings) -> list[str]:
        if "rule" in theirs[OWN_PATCHER]:
            return ["transformers lacks this patching rule: give it patch_lengths yourself."]
        return []

    def take(self, left: Settings, ours: Settings) -> Settings:
        sections = {name: dict(left.pop(name, None) or {}) for name in _SECTIONS}
        decoder, encoder, latent, entropy = (_sizes(name, each) for name, each in sections.items())
        if encoder.pop("dim") != decoder["dim"]:
            raise ValueError("its local encoder and decoder differ in hidden_size.")
        if sections["encoder_config"].get("cross_attn_all_layers") and encoder["n_layers"] > 1:
            raise ValueError("cross_attn_all_layers is not supported in the encoder.")
        entropy["sliding_window"] = sections["patcher_config"].get("sliding_window", 512)
        blt: Settings = {"encoder": encoder, "latent": latent, "entropy": entropy}
        blt["patcher"] = _patcher(left)
        blt["read_in_every_layer"] = sections["decoder_config"].get("cross_attn_all_layers", True)
        blt["hash_lengths"] = left.pop("encoder_hash_byte_group_size", None) or [3, 4, 5, 6, 7, 8]
        return decoder | {"blt": blt}

    def nest(self, theirs: Settings, config: ModelConfig) -> Settings:
        blt = config.blt
        assert blt is not None
        for name, (stack, *_) in _SECTIONS.items():
            own = config.of_stack(stack) if stack else config
            sizes = own.model_dump() | {"n_kv_heads": own.kv_heads, "ffn_dim": own.ffn_width}
            theirs[name] = {key: sizes[ours] for key, ours in _KEYS.items()} | {
                "rope_parameters": {"rope_type": "default", "rope_theta": own.rope_theta},
                "rope_theta": own.rope_theta,  # where transformers 4 looks for it
                "max_position_embeddings": config.context_length,
                **({} if stack == "latent" else {"vocab_size": config.vocab_size}),
            }
        local = {
            "cross_attn_k": blt.vectors_per_patch,
            "hidden_size_global": config.of_stack("latent").dim,
        }
        theirs["encoder_config"] |= local
        theirs["decoder_config"] |= local | {"cross_attn_all_layers": blt.read_in_every_layer}
        theirs["patcher_config"]["sliding_window"] = blt.entropy.sliding_window
        patcher = blt.patcher
        theirs |= {
            "encoder_hash_byte_group_size": blt.hash_lengths,
            "patch_in_forward": patcher.needs_entropies,
            "patching_mode": "entropy" if patcher.rule == "global" else patcher.rule,
            "patching_threshold": patcher.threshold,
            "max_patch_length": patcher.max_patch_size,
            "use_cache": False,  # with which transformers' generation fails
        }
        lacking = {"patch_size"} if patcher.rule == "global" else None
        return theirs | {OWN_PATCHER: patcher.model_dump(include=lacking)}


def _sizes(name: str, theirs: Settings) -> Settings:
    _, dim, layers, heads, ffn, theta = _SECTIONS[name]
    ours = {"dim": dim, "n_layers": layers, "n_heads": heads, "ffn_dim": ffn, "norm_eps": 1e-5}
    ours |= {key: theirs[each] for each, key in _KEYS.items() if theirs.get(each)}
    rope = dict(theirs.get("rope_parameters") or theirs.get("rope_scaling") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if (kind, theirs.get("hidden_act", "silu")) != ("default", "silu") or theirs.get("dropout"):
        raise ValueError(f"{name} needs plain RoPE, silu and no dropout.")
    return ours | {
        "n_kv_heads": ours.get("n_kv_heads", ours["n_heads"]),
        "ffn_dim": ours["ffn_dim"] or 8 * int(ours["dim"] or 0) // 3,
        "rope_theta": rope.get("rope_theta", theirs.get("rope_theta", theta)),
    }


def _patcher(left: Settings) -> Settings:
    """As transformers cuts when it is given no patch_lengths."""
    mode, has_model = left.pop("patching_mode", "entropy"), left.pop("patch_in_forward", True)
    size, threshold = left.pop("patch_size", 4), left.pop("patching_threshold", 1.335442066192627)
    longest = left.pop("max_patch_length", None)
    if "rule" in (own := left.pop(OWN_PATCHER, None) or {}):
        return own
    if has_model and (mode != "entropy" or size is None):
        raise ValueError(f"its patcher would be unused, with patching_mode={mode}.")
    if not has_model:
        return {"rule": "static", "patch_size": 1}
    return {"rule": "global", "threshold": threshold, "max_patch_size": longest, **own}


def _blocks(theirs: str, ours: str, stack: StackName | None) -> Iterator[Link]:
    for link in (link for link in LLAMA_LINKS if LAYER in link.theirs):
        is_paired = link.theirs.endswith(("q_proj", "k_proj"))
        yield Link(theirs + link.theirs, (ours + link.ours[0],), is_paired=is_paired, stack=stack)


def _crossing(theirs: str, ours: str) -> tuple[Link, ...]:
    projections = links_in(theirs, ours, q_proj="query", k_proj="key", v_proj="value", o_proj="out")
    return projections + links_in(theirs, ours, q_norm="query_norm", k_norm="key_norm")


BLT = Family(
    "BltForCausalLM",
    {
        "vocab_size": ("vocab_size", 260),
        "max_position_embeddings": ("max_seqlen", 4096),
        "local_attention_window_len": ("sliding_window", 512),
        "cross_attn_k": ("blt.vectors_per_patch", 2),
        "encoder_hash_byte_group_vocab": ("blt.hash_rows", 500_002),
    },
    (
        *links_in(lm_head="output", encoder_hash_tok_embedding="hash_embedding"),
        *links_in("local_encoder.", embed_tokens="embedding"),
        *_blocks("local_encoder.", "encoder.", "encoder"),
        *links_in("local_encoder.", "pooling.", patch_embedding_projection="projection"),
        *_crossing("local_encoder.cross_attn_layers.0.", "pooling."),
        *links_in("global_transformer.", token_embedding_projection="into_latent"),
        *_blocks("global_transformer.", "latent.", "latent"),
        *links_in("local_decoder.", patch_embedding_projection="from_latent", norm="norm"),
        *_crossing("local_decoder.cross_attn_layers.{}.", "readings.{}."),
        *_blocks("local_decoder.", "", None),
        *links_in("patcher.", "entropy.", embed_tokens="embedding", norm="norm", lm_head="output"),
        *_blocks("patcher.", "entropy.", "entropy"),
    ),
    only={"encoder_hash_byte_group_nb_functions": 1, "tie_word_embeddings": False},
    unread=(
        *("patching_batch_size", "rope_parameters", "rope_theta"),
        # transformers' converter copies these from the original code, and its model reads none.
        *("realtime_patching", "patching_device", "monotonicity", "pm_size"),
        "patching_threshold_add",
    ),
    dialect=_FourNetworks(),
)
