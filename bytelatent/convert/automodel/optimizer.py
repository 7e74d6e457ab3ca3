"""The sections `optimizer` and `lr_scheduler`."""

from bytelatent.convert.automodel import data
from bytelatent.convert.translation import Translation, as_number

# Their optimizer -> its weight decay, if the recipe gives none.
_DECAYS = {"Adam": 0, "AdamW": 0.01, "FusedAdam": 0, "FlashAdamW": 0.01}
# Automodel's own names for the same four, which have other defaults than the classes have.
_CONFIGS = {"adam": "Adam", "adamw": "AdamW", "fused_adam": "FusedAdam"}
_CONFIGS |= {"flash_adamw": "FlashAdamW"} | {f"{name}Config": name for name in _DECAYS}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "WSD": "wsd"}
_ADAM_PLUGIN = '''"""torch's Adam, whose weight decay is an L2 penalty: it joins the gradient."""

import torch

import bytelatent as bl

bl.register_optimizer("adam_l2")(torch.optim.Adam)
'''


def translate(t: Translation) -> None:
    target = t.text("optimizer._target_", "AdamW")
    kind = _CONFIGS.get(target, target)
    t.copy("optim.lr", "optimizer.lr", 1e-4 if target in _CONFIGS else 1e-3)
    if kind in _DECAYS:
        decay = 0.01 if target in _CONFIGS else _DECAYS[kind]
        t.copy("optim.weight_decay", "optimizer.weight_decay", decay)
        _adam(t, kind)
    else:
        reason = f"Only {', '.join(_DECAYS)} convert."
        if "muon" in kind.lower():
            reason = "Muon scales its updates otherwise here, so it needs a rate of its own."
        t.need("optim.name", reason, "optimizer._target_")
        own = [key for key in t.theirs if key.startswith("optimizer.") and not t.table.rule_of(key)]
        t.skip("It belongs to an optimizer that optim.name replaces.", *own)
    if t.has_section("lr_scheduler"):
        _schedule(t)
    else:
        for key, value in {"scheduler": "constant", "warmup": 0, "lr_min_ratio": 0}.items():
            t.put(f"optim.{key}", value)


def _adam(t: Translation, kind: str) -> None:
    betas = as_number(t.words("optimizer.betas")) or [0.9, 0.999]
    if len(betas) != 2:
        t.refuse("Adam takes two of them.", "optimizer.betas")
    decay = t.final_value("optim.weight_decay")
    is_decoupled = kind != "Adam" and t.is_on("optimizer.adam_w_mode", True)
    if decay and not is_decoupled and "optim.name" not in t.overrides:
        t.put("optim.name", "adam_l2", "optimizer._target_", "optimizer.adam_w_mode")
        t.put("optim.options.betas", betas, "optimizer.betas")
        t.copy("optim.options.eps", "optimizer.eps")
        t.attach("plugins", "_adam.py", _ADAM_PLUGIN, "optimizer._target_")
        t.notes.append(
            "The recipe's Adam adds its weight decay to the gradient, so a plugin beside this "
            "file brings torch's. Convert with optim.name=adamw for AdamW, which is faster."
        )
        return
    t.put("optim.name", "adamw", "optimizer._target_")
    t.copy("optim.epsilon", "optimizer.eps")
    for number, beta in enumerate(betas[:2], 1):
        t.put(f"optim.beta{number}", beta, "optimizer.betas")
    moments = ("optimizer.exp_avg_dtype", "optimizer.exp_avg_sq_dtype")
    if all(t.text(key) in ("bfloat16", "bf16") for key in moments):
        t.put("optim.moments_dtype", "bf16", *moments)
    else:
        t.skip("The moments are kept in fp32.", *moments)
    if kind == "FlashAdamW":
        t.notes.append("FlashAdamW quantizes its state. Here it is in fp32, and takes more memory.")


def _schedule(t: Translation) -> None:
    name = t.choose("optim.scheduler", "lr_scheduler.lr_decay_style", _SCHEDULES, "cosine")
    # The floor and the start follow from the optimizer's rate, even where max_lr is the peak.
    rate = t.number("optimizer.lr", t.ours["optim.lr"])
    peak = t.number("lr_scheduler.max_lr", rate) or 1
    t.copy("optim.lr", "lr_scheduler.max_lr")
    floor = t.number("lr_scheduler.min_lr", rate / 100)
    t.put("optim.lr_min_ratio", floor / peak, "lr_scheduler.min_lr")
    steps = t.size("steps", 0) or data.steps_in_epochs(t) or 0
    _warm_up(t, steps)
    end = t.number("lr_scheduler.lr_decay_steps", steps)
    if name == "constant":
        t.skip("The rate is constant.", "lr_scheduler.lr_decay_steps")
    elif end != steps:
        t.copy("optim.decay_steps", "lr_scheduler.lr_decay_steps")
    if name == "wsd":
        length, shape = "lr_scheduler.wsd_decay_steps", "lr_scheduler.lr_wsd_decay_style"
        t.put("optim.decay_fraction", t.number(length) / (end or 1), length, shape)
        if not end:
            t.need("steps", "Its share of the run needs the run's length.", length)
        if t.text(shape) != "linear":
            t.refuse("wsd decays linearly here.", shape)


def _warm_up(t: Translation, steps: int) -> None:
    length, start = "lr_scheduler.lr_warmup_steps", "lr_scheduler.init_lr"
    t.copy("optim.warmup", length, min(1000, steps // 10))
    if not (steps or length in t or "optim.warmup" in t.overrides):
        t.notes.append(
            "Automodel warms up for a tenth of the steps, at most 1000, and only the data tells "
            "how many there are. This run has no warm-up until you set optim.warmup."
        )
    t.skip("The warm-up starts at 0 here.", start)
    if t.ours["optim.warmup"] and start not in t:
        t.notes.append("The warm-up starts at 0, and not at a tenth of the peak.")
    elif t.ours["optim.warmup"] and t.number(start):
        t.notes.append(f"The warm-up starts at 0, and not at {t.number(start):g}.")
