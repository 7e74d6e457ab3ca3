"""The models of Lingua's other trainers: mamba, fastRNN and mtp."""

from bytelatent.convert.translation import Translation

MAMBA_KEYS = """model.state_dim model.n_groups model.dt_bias model.conv_size
    model.init_args.A_init_min model.init_args.A_init_max model.init_args.dt_min
    model.init_args.dt_max"""
_RNNS = {"minGRU": ["min_gru"], "minLSTM": ["min_lstm"], "hawk": ["hawk"]}


def translate(t: Translation) -> None:
    if (heads := t.count("model.n_future_head")) > 1:
        t.put("model.mtp.depth", heads - 1, "model.n_future_head")
        t.put("model.mtp.kind", "parallel", "model.n_future_head")
    if "model_type" in t:
        mixers = t.choose("model.mixers", "model_type", _RNNS)
        if mixers in _RNNS.values():
            _rnn(t, mixers[0])
    elif any(key in t for key in (*MAMBA_KEYS.split(), "model.ssm_chunk_size")):
        _mamba(t)


def _width(t: Translation, base: int, multiplier: str) -> int:
    multiple = t.size("model.multiple_of", 256)
    return -(-int(base * t.number(multiplier, 1)) // multiple) * multiple


def _recurrent_block(t: Translation, name: str) -> None:
    """Their `n_heads` is the mixer's, and they leave out the convolution unless it has a size."""
    t.ours.pop("model.n_heads", None)
    size = t.count("model.conv_size") if "model.conv_size" in t else None
    t.put(f"model.part_options.{name}.conv_size", size, "model.conv_size")
    if name != "hawk":
        t.put("model.feed_forwards", [False])
        t.ours.pop("model.ffn_dim_multiplier", None)
    t.notes.append(
        "With data.doc_masking, the state restarts at each document. Lingua's never does."
    )


def _rnn(t: Translation, name: str) -> None:
    _recurrent_block(t, name)
    options, dim = f"model.part_options.{name}", t.size("model.dim", 512)
    multiplier = "model.lru_dim_multiplier" if name == "hawk" else "model.ffn_dim_multiplier"
    if multiplier in t:
        base = int(4 / 3 * dim) if name == "hawk" else 2 * dim
        t.put(f"{options}.width", _width(t, base, multiplier), multiplier)
    if name != "hawk":
        t.skip("Each channel has a state of its own, whatever the heads.", "model.n_heads")
        return
    t.put(f"{options}.n_heads", t.count("model.n_heads"), "model.n_heads")
    t.notes.append(
        "Hawk follows its paper here. Lingua's also adds the normalised input to the stream, and "
        "starts with states that last for about one token."
    )


def _mamba(t: Translation) -> None:
    t.put("model.mixers", ["mamba2"])
    _recurrent_block(t, "mamba2")
    heads, groups = t.count("model.n_heads", 8), t.count("model.n_groups")
    width = _width(t, 2 * t.size("model.dim", 512), "model.ffn_dim_multiplier")
    rates = ("model.init_args.A_init_min", "model.init_args.A_init_max")
    steps = ("model.init_args.dt_min", "model.init_args.dt_max")
    for option, value, *keys in (
        ("n_heads", heads, "model.n_heads"),
        ("head_dim", width // heads, "model.ffn_dim_multiplier"),
        ("state_dim", t.count("model.state_dim", 128), "model.state_dim"),
        ("n_groups", groups, "model.n_groups"),
        ("norm_by_group", groups == 1),
        ("conv_bias", False),
        ("step_bias", t.is_on("model.dt_bias"), "model.dt_bias"),
        ("initial_rates", [t.number(rates[0], 1), t.number(rates[1], 16)], *rates),
        ("initial_steps", [t.number(steps[0], 0.001), t.number(steps[1], 0.1)], *steps),
    ):
        t.put(f"model.part_options.mamba2.{option}", value, *keys)
