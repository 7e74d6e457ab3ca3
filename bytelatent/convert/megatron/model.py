"""The flags that describe a decoder. Without any, Megatron builds a GPT-2."""

from bytelatent.convert.megatron import positions
from bytelatent.convert.megatron.hybrids import is_mamba, layer_pattern, spec_name
from bytelatent.convert.translation import Translation, as_number

_NORMS = {"LayerNorm": "layer", "RMSNorm": "rms", "layernorm": "layer", "rmsnorm": "rms"}
# MindSpeed's layer specs that assemble what the other flags describe, and little more.
_SPECS: tuple[str, ...] = (
    "deepseek",
    "gemma2",
    "qwen3",
    "qwen3_next",
    "qwen2_moe",
    "phi35",
    "phi35_moe",
)
_SPECS += ("hunyuan", "minicpm", "bailing", "minimax", "grok", "plm")


def translate(t: Translation) -> None:
    if pattern := layer_pattern(t):
        t.ours.setdefault("model.n_layers", len(pattern))
    for flag in ("num-layers", "hidden-size", "num-attention-heads", "seq-length"):
        if t.table.copied[flag] not in t.ours:
            t.need(t.table.copied[flag], "It is missing.", flag)
    if "noop-layers" in t:
        t.put("model.n_layers", len(working_layers(t)), "noop-layers")
    for part in (
        _vocabulary,
        _feed_forward,
        _attention,
        _windows,
        positions.translate,
        _multipliers,
    ):
        part(t)
    t.choose("model.norm", "normalization", _NORMS, "LayerNorm")
    t.copy("model.embedding_dropout", "hidden-dropout", 0.1)
    t.copy("model.residual_dropout", "hidden-dropout", 0.1)
    t.copy("model.attention_dropout", "attention-dropout", 0.1)
    t.copy("model.init_base_std", "init-method-std", 0.02)
    t.put("model.init_depth_scaled", True)
    if t.ours.get("model.positions") == "alibi" and "embed-layernorm" in t:
        t.put("model.family", "bloom", "embed-layernorm")
    _spec(t)


def _spec(t: Translation) -> None:
    name = spec_name(t)
    if name == "grok":
        t.put("model.post_norms", True, "spec")
    elif name == "minimax" and t.is_on("qk-layernorm"):
        t.put("model.qk_norm", "projection", "spec")
    elif name in _SPECS or t.text("spec") == "local":
        t.skip("The other flags describe these layers.", "spec")
    elif "spec" in t and not is_mamba(t):
        reason = f"{t.words('spec')[0]} builds layers of a family that we lack."
        t.lack(f"the family {name or t.text('spec')}", reason, "spec")


def working_layers(t: Translation) -> list[int]:
    """Their numbers among MindSpeed's slots, some of which may be left empty."""
    empty = as_number(t.text("noop-layers").split(","))
    return [n for n in range(t.count("num-layers", t.size("model.n_layers"))) if n not in empty]


def _vocabulary(t: Translation) -> None:
    untied = "untie-embeddings-and-output-weights"
    t.put("model.weight_tying", not t.is_on(untied), untied)
    divisor = "make-vocab-size-divisible-by"
    multiple = t.count(divisor, 128) * t.count("tensor-model-parallel-size")
    if (padded := t.first("padded-vocab-size", "pad-vocab-size-to")) in t:
        t.copy("model.vocab_size", padded)
    elif "vocab-size" in t:
        rows = -(-t.count("vocab-size") // multiple) * multiple
        t.put("model.vocab_size", rows, "vocab-size", divisor)
    else:
        t.put("model.vocab_multiple_of", multiple, divisor)


def _feed_forward(t: Translation) -> None:
    has_biases = not t.is_on("disable-bias-linear")
    t.put("model.ffn_bias", has_biases, "disable-bias-linear")
    for ours, flag in (("qkv_bias", "add-qkv-bias"), ("attention_out_bias", "add-dense-bias")):
        t.put(f"model.{ours}", has_biases or t.is_on(flag), flag, "disable-bias-linear")
    gated = {"swiglu": "silu", "geglu": "gelu", "gelu-tanh": "gelu_tanh", "quick-geglu": "silu"}
    flag = next((each for each in gated if t.is_on(each)), "glu-activation")
    t.put("model.ffn_gated", flag in t and t.text("fc-type") != "up_down", flag, "fc-type")
    if flag in gated:
        t.put("model.activation", gated[flag], flag)
    elif flag in t:
        t.choose("model.activation", flag, {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"})
    elif t.is_on("squared-relu"):
        t.put("model.activation", "relu2", "squared-relu")
    else:  # the kernel that fuses the bias into GELU approximates it
        is_tanh = t.is_on("openai-gelu") or (has_biases and not t.is_on("no-bias-gelu-fusion"))
        activation = "gelu_tanh" if is_tanh else "gelu"
        t.put("model.activation", activation, "openai-gelu", "no-bias-gelu-fusion")
    if "ffn-hidden-size" in t:
        return
    if flag in t:
        dim = t.size("model.dim")
        t.put("model.ffn_dim", 8 * dim // 3 // 64 * 64 if flag == "swiglu" else 4 * dim)
    else:
        t.put("model.multiple_of", 1)


def _attention(t: Translation) -> None:
    if (latent := t.first("multi-latent-attention", "multi-head-latent-attention")) in t:
        _latent_attention(t, latent)
    else:
        if t.is_on("group-query-attention"):
            groups = t.count("num-query-groups")
            t.put("model.n_kv_heads", groups, "group-query-attention", "num-query-groups")
        if t.is_on("qk-layernorm"):
            t.put("model.qk_norm", "head", "qk-layernorm")
    if "query-pre-attn-scalar" in t:
        scale = t.count("query-pre-attn-scalar") ** -0.5
        t.put("model.attention_scale", scale, "query-pre-attn-scalar")
    t.choose("model.attention_sinks", "softmax-type", {"vanilla": False, "learnable": True})
    if t.count("cla-share-factor") > 1:
        t.put("model.kv_share_factor", t.count("cla-share-factor"), "cla-share-factor")
        t.credit("model.kv_share_factor", "share-kvstates")


def _windows(t: Translation) -> None:
    if "window-size" in t:
        match as_number(t.text("window-size").strip("()[]").split(",")):
            case [int(earlier), 0] if earlier >= 0:  # ours counts the query's own token too
                t.put("model.sliding_window", earlier + 1, "window-size")
            case _:
                t.refuse("A window reaches back and never ahead, as 127,0 does.", "window-size")
        if (every := "window-attn-skip-freq") in t:
            t.put("model.window_pattern", "S" * (t.count(every) - 1) + "F", every)
    if "interleave-sliding-window" in t:
        t.copy("model.sliding_window", "interleave-sliding-window")
        t.put("model.window_pattern", "SF", "interleave-sliding-window")
    reach = t.size("model.sliding_window", t.size("data.seq_len"))
    if "pre-tockens" in t and t.count("pre-tockens") < reach:
        reason = "It narrows attention under some of Ascend's mask modes only."
        t.need("model.sliding_window", reason, "pre-tockens")


def _latent_attention(t: Translation, flag: str) -> None:
    still = t.first("qk-head-dim", "qk-nope-head-dim")
    rotating = t.first("qk-pos-emb-head-dim", "qk-rope-head-dim")
    t.put("model.head_dim", t.count(still, 128) + t.count(rotating, 64), still, rotating)
    t.skip("Latent attention has its own widths.", "kv-channels")
    t.put("model.mla.kv_rank", t.count("kv-lora-rank", 32), "kv-lora-rank", flag)
    t.copy("model.mla.query_rank", "q-lora-rank")
    t.copy("model.mla.rope_dim", rotating)
    t.copy("model.mla.value_dim", "v-head-dim")
    t.put("model.mla.norm_eps", t.number("norm-epsilon", 1e-5), "qk-layernorm")
    if not t.is_on("qk-layernorm") and spec_name(t) != "plm":
        t.refuse("The latents are always normalised here, as with --qk-layernorm.", flag)


def _multipliers(t: Translation) -> None:
    flags = ("scale-emb", "embedding-multiplier-scale", "input-embeds-norm")
    factor = t.number(flags[0], 1) * t.number(flags[1], 1)
    if t.is_on(flags[2]):
        factor = "sqrt_dim" if factor == 1 else factor * t.size("model.dim") ** 0.5
    t.put("model.embedding_multiplier", factor, *flags)
    factor = t.number("output-multiplier-scale", 1)
    if "dim-model-base" in t:
        factor *= t.number("dim-model-base") / t.size("model.dim")
    t.put("model.logit_multiplier", factor, "output-multiplier-scale", "dim-model-base")
