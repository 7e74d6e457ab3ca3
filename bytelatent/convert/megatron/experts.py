"""The flags of mixtures of experts."""

import re

from bytelatent.convert.megatron.model import working_layers
from bytelatent.convert.translation import Translation

_BALANCING = "moe-router-load-balancing-type"
# MindSpeed's routers that take the best of a softmax over all experts, and know of no groups.
_UNGROUPED = ("softmax_topk", "pai_megatron_aux_loss")
_SOFTMAX_FIRST = (*_UNGROUPED, "group_limited_greedy")
_GROUPS = ("moe-router-num-groups", "n-group")
_BEST_GROUPS = ("moe-router-group-topk", "topk-group")
_GROUP_LOSSES = {
    "moe-device-level-aux-loss-coeff": "device_balance_loss",
    "moe-comm-aux-loss-coeff": "communication_loss",
}
# Any of these tells DeepSpeed's experts from Megatron's, which have other defaults.
_DEEPSPEEDS = (
    "deepspeed",
    "deepspeed-config",
    "topk",
    "moe-loss-coeff",
    "moe-expert-parallel-size",
)
_ROUTERS = ("aux_loss", "seq_aux_loss", "none", "noaux_tc", *_SOFTMAX_FIRST)


def translate(t: Translation) -> None:
    if len(set(t.words("num-experts"))) > 1:
        reason = "Every layer with experts has the same number of them here."
        t.lack("a pyramid of experts", reason, "num-experts")
        return
    if "num-experts" in t:  # DeepSpeed may give the number once for each layer
        t.theirs["num-experts"] = t.words("num-experts")[0]
    if t.is_on("quick-geglu"):
        _clamped_activation(t)
    if t.number("num-experts") < 2:
        t.ours.pop("distributed.ep_size", None)
        t.skip("There are no experts.", "expert-model-parallel-size", "moe-expert-parallel-size")
        return
    t.copy("model.moe.n_experts", "num-experts")
    if any(flag in t for flag in _DEEPSPEEDS):
        _deepspeeds(t)
    else:
        _megatrons(t)


def _clamped_activation(t: Translation) -> None:
    limit = "activation-func-clamp-value"
    if t.number("num-experts") > 1 and t.number("glu-linear-offset") == 1 and limit in t:
        t.put("model.moe.swiglu_limit", t.number(limit), limit, "glu-linear-offset", "quick-geglu")
    else:
        reason = (
            f"Only experts have it here, as gpt-oss's: with --glu-linear-offset 1 and --{limit}."
        )
        t.refuse(reason, "quick-geglu")


def _deepspeeds(t: Translation) -> None:
    t.copy("model.moe.top_k", "topk", 1)
    t.copy("model.moe.every", "expert-interval", 2)
    is_alone = t.count("topk") == 1  # and then keeps its score
    t.put("model.moe.normalize", not is_alone, "topk")
    t.copy("model.routing.balance_loss", "moe-loss-coeff", 0.1)
    if not t.is_on("disable-moe-token-dropping"):
        t.copy("model.routing.capacity_factor", "moe-train-capacity-factor", 1.0)
        t.skip("See the note on full experts.", "moe-min-capacity", "moe-eval-capacity-factor")
        t.notes.append(
            "A full expert drops a row's latest tokens, in training only. DeepSpeed counts over a "
            "microbatch, has a least capacity, drops at random with --topk 1, and drops in "
            "evaluation too."
        )
    if not is_alone:
        t.notes.append(
            "The router takes the best experts, and balances all its choices. With --topk 2, "
            "DeepSpeed by default samples the second, and balances the first alone."
        )


def _megatrons(t: Translation) -> None:
    t.copy("model.moe.top_k", "moe-router-topk", 2)
    t.copy("model.moe.expert_dim", t.first("moe-ffn-hidden-size", "moe-intermediate-size"))
    t.copy("model.moe.shared_dim", "moe-shared-expert-intermediate-size")
    if shared := t.number("n-shared-experts"):
        width = t.size("model.moe.expert_dim", t.size("model.ffn_dim", 4 * t.size("model.dim")))
        t.put("model.moe.shared_dim", shared * width, "n-shared-experts")
    t.copy("model.moe.shared_gate", t.first("shared-expert-gate", "moe-shared-expert-gate"))
    if (router := t.text(_BALANCING, "aux_loss")) not in _ROUTERS:
        reason = f"There is no {router} routing here, only {', '.join(_ROUTERS)}."
        t.lack(f"{router} routing", reason, _BALANCING)
    _layers(t)
    _weights(t, router)
    if router in _UNGROUPED:
        t.skip(f"MindSpeed's {router} chooses among all experts.", *_GROUPS, *_BEST_GROUPS)
    else:
        _groups(t, router)
    _balance(t, router)
    has_dense_layers = any("dense" in key or key == "model.moe.every" for key in t.ours)
    if t.is_on("quick-geglu") and (has_dense_layers or "model.moe.shared_dim" in t.ours):
        t.refuse("Only routed experts have this activation here.", "quick-geglu")


def _layers(t: Translation) -> None:
    if t.number("first-k-dense-replace") > 0:
        t.copy("model.moe.first_dense", "first-k-dense-replace")
    t.copy("model.moe.every", "expert-interval")
    pattern, slots = t.text("moe-layer-freq", "1").replace(" ", ""), working_layers(t)
    if re.fullmatch(r"-?\d+", pattern):
        dense = [n for n, slot in enumerate(slots) if slot % max(1, int(pattern))]
    else:  # a Python expression, such as ([0]*3+[1]*58)
        terms = [
            re.fullmatch(r"\[([01,]+)\](?:\*(\d+))?", x) for x in pattern.strip("()").split("+")
        ]
        marks = "".join(term[1].replace(",", "") * int(term[2] or 1) for term in terms if term)
        if not all(terms) or len(marks) != len(slots):
            reason = "It is not a sum of lists with a 0 or a 1 for each layer."
            t.need("model.moe.dense_layers", reason, "moe-layer-freq")
        dense = [n for n, mark in enumerate(marks) if mark == "0"]
    if dense and dense == list(range(len(dense))):
        first = max(len(dense), t.number("first-k-dense-replace"))
        t.put("model.moe.first_dense", first, "moe-layer-freq")
    elif dense:
        t.put("model.moe.dense_layers", dense, "moe-layer-freq")


def _weights(t: Translation, router: str) -> None:
    """How the chosen experts' outputs are weighed. Each router reads only some of the flags."""
    has_rivals = t.size("model.moe.top_k") > 1
    if router in _SOFTMAX_FIRST:
        normalizes = False
    else:
        scorings = {name: name for name in ("softmax", "sigmoid")}
        usual = "sigmoid" if router == "noaux_tc" else ""
        scoring = t.choose("model.moe.scoring", "moe-router-score-function", scorings, usual)
        normalizes = has_rivals if scoring == "sigmoid" else not t.is_on("moe-router-pre-softmax")
        t.credit("model.moe.normalize", "moe-router-pre-softmax")

    reads_the_flag = router in ("aux_loss", "softmax_topk")
    reads_the_flag |= has_rivals and router in ("group_limited_greedy", "noaux_tc")
    is_asked = reads_the_flag and t.is_on("norm-topk-prob")
    t.put("model.moe.normalize", normalizes or is_asked, _BALANCING)
    if is_asked:
        t.credit("model.moe.normalize", "norm-topk-prob")
    else:
        t.skip(f"The {router} router does not read it.", "norm-topk-prob")

    scale = t.first("moe-router-topk-scaling-factor", "routed-scaling-factor")
    if router == "pai_megatron_aux_loss":
        t.skip(f"The {router} router does not read it.", scale)
    elif is_asked and router in ("aux_loss", "group_limited_greedy"):
        t.skip("With --norm-topk-prob, this router's weights sum to 1 whatever the scale.", scale)
    else:
        t.copy("model.moe.scale", scale)


def _groups(t: Translation, router: str) -> None:
    groups, best = t.first(*_GROUPS), t.first(*_BEST_GROUPS)
    count = t.count(groups, t.size("distributed.ep_size") if router in _SOFTMAX_FIRST else 1)
    is_limited = t.count(best, count) < count
    if is_limited or (count > 1 and any(_group_losses(t, router).values())):
        t.put("model.moe.n_groups", count, groups)
        t.put("model.moe.top_groups", t.count(best, count), best)
    if is_limited and router != "noaux_tc":
        judges = 1 if router in _SOFTMAX_FIRST else t.size("model.moe.top_k") // t.count(best)
        if judges == 1:
            t.put("model.moe.group_score", "best", best, _BALANCING)
        elif judges != 2:
            t.refuse(
                f"A group counts by its 1 or 2 best experts here, and there by {judges}.", best
            )


def _group_losses(t: Translation, router: str) -> dict[str, float]:
    """By their flags. Only DeepSeek-V2's router has them."""
    return {flag: t.number(flag) for flag in _GROUP_LOSSES if router == "group_limited_greedy"}


def _balance(t: Translation, router: str) -> None:
    if router == "softmax_topk":
        t.skip("MindSpeed's softmax_topk has no balance loss.", "moe-aux-loss-coeff", "seq-aux")
    elif router not in ("none", "noaux_tc") or t.is_on("seq-aux"):
        weight = t.number("moe-aux-loss-coeff")
        t.put("model.routing.balance_loss", weight, "moe-aux-loss-coeff", "seq-aux", _BALANCING)
    for flag, weight in _group_losses(t, router).items():
        if weight and "model.moe.n_groups" in t.ours:  # With one group, it is a constant.
            t.copy(f"model.routing.{_GROUP_LOSSES[flag]}", flag)
    t.copy("model.routing.z_loss", "moe-z-loss-coeff")
    if t.is_on("moe-router-enable-expert-bias"):
        t.put("model.moe.selection_bias", True, "moe-router-enable-expert-bias")
        if "lora-target-modules" not in t:  # which freezes the routers
            t.copy("model.routing.bias_rate", "moe-router-bias-update-rate", 1e-3)
    t.copy("model.routing.force_balance", t.first("moe-router-force-load-balancing", "fix-router"))
    t.copy("model.routing.input_jitter", "moe-input-jitter-eps")
    t.choose("model.routing.input_jitter", "noisy-gate-policy", {"Jitter": 0.01, "None": 0})
    if router in _SOFTMAX_FIRST and "moe-expert-capacity-factor" in t:
        t.skip(f"The {router} router drops no tokens.", "moe-expert-capacity-factor")
    elif "moe-expert-capacity-factor" in t:
        t.copy("model.routing.capacity_factor", "moe-expert-capacity-factor")
        if t.text("moe-token-drop-policy", "probs") != "position":
            reason = "A full expert drops the latest tokens here, and there the least likely."
            t.need("model.routing.capacity_factor", reason, "moe-expert-capacity-factor")
            if "model.routing.capacity_factor" not in t.overrides:
                t.lacking.append("experts that drop their least likely tokens")
    elif "use-mcore-models" not in t:
        t.copy("model.routing.capacity_factor", "moe-train-capacity-factor")
