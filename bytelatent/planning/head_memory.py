"""Estimates the bytes that the head and the loss take."""

from bytelatent.models.ops.chunked import CHUNK_LOGITS
from bytelatent.objectives.base_config import HeadWork
from bytelatent.planning.setting import Setting

# What is asked of the head -> the bytes for each logit of a chunk, in fp32 and in bf16.
_BYTES_PER_LOGIT: dict[HeadWork, tuple[int, int]] = {
    "cross_entropy": (4, 8),
    "divergence": (12, 14),  # Three tensors in fp32. JSD has a fourth for a moment.
    "log_probs": (4, 6),
    "entropies": (8, 10),
    "few_logits": (0, 0),
    "values": (0, 0),
}


def saved_by_head(setting: Setting) -> float:
    """Its weight's gradient exists in fp32 while all activations still do."""
    table = setting.anatomy.vocabulary.on_each_of(setting.layout.tensor)
    has_gradient = setting.objective.head_work != "values"
    of_each = 4 * table * has_gradient + (2 + setting.layout.tensor) * setting.stream_bytes
    return of_each * (1 + setting.model.mtp.depth)


def loss_workspace(setting: Setting) -> float:
    """One chunk of logits, and the final hidden states of whole rows."""
    layout = setting.layout
    logits = setting.scored_tokens * (setting.model.vocab_size or 0) / layout.tensor
    chunks = -(-logits // CHUNK_LOGITS["cuda" if setting.on_gpu else "cpu"])
    rows = 2 * setting.stream_bytes * layout.ranks_per_pass
    return logits / chunks * _bytes_per_logit(setting) + rows


def _bytes_per_logit(setting: Setting) -> int:
    work = setting.objective.head_work
    if work == "cross_entropy" and setting.on_gpu and setting.distributed.compile:
        return 2 * setting.value_bytes  # One kernel reads the logits, and writes their gradient.
    in_fp32, in_bf16 = _BYTES_PER_LOGIT[work]
    return in_fp32 if setting.value_bytes == 4 else in_bf16
