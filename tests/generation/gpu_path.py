"""Has a CPU decode as a GPU does. Plain attention stands in for the two CUDA kernels."""

import torch
import torch.nn.functional as F

from bytelatent.generation import compiled, continuous, decoding
from bytelatent.models.caches import slot_cache
from bytelatent.models.ops.kernels import varlen


def attend_by_sequence(query, key, value, starts, key_starts, counts, is_causal, window, scale):
    """What both kernels compute, on [tokens, heads, width]."""
    outputs = []
    for number, count in enumerate(counts.tolist()):
        keys = slice(key_starts[number], key_starts[number] + count)
        inputs = (query[starts[number] : starts[number + 1]], key[keys], value[keys])
        distance = torch.arange(count - len(inputs[0]), count)[:, None] - torch.arange(count)
        mask = ((distance >= 0) | (not is_causal)) & (distance < (window or count))
        inputs = [each.transpose(0, 1) for each in inputs]
        output = F.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def flash(query, key, value, **given):
    starts, counts, left = given["cum_seq_q"], given["seqused_k"], given["window_size_left"]
    assert given["max_q"] >= starts.diff().max() and given["max_k"] >= counts.max()
    places = (starts, given["cum_seq_k"], counts)
    window = None if left is None else left + 1
    return [
        attend_by_sequence(query, key, value, *places, given["is_causal"], window, given["scale"])
    ]


def efficient(query, key, value, **given):
    starts = given["cu_seqlens_q"]
    assert query.shape[2] == key.shape[2] and given["max_seqlen_q"] >= starts.diff().max()
    places = (starts, given["cu_seqlens_k"], given["seqlen_k"])
    mask = ({0: False, 2: True}[given["custom_mask_type"]], given["window_size"])
    return [attend_by_sequence(query[0], key[0], value[0], *places, *mask, given["scale"])[None]]


def take_the_gpu_path(monkeypatch, kernel, traces=False):
    monkeypatch.setattr(varlen, "_flash_attention", flash)
    monkeypatch.setattr(varlen, "_efficient_attention", efficient)
    monkeypatch.setattr(varlen, "flash_takes", lambda query: kernel == "flash")
    for module in (slot_cache, continuous):
        monkeypatch.setattr(module, "reads_ranges", lambda config, device: True)
    monkeypatch.setattr(decoding, "_steps_per_wait", lambda model: 5)
    monkeypatch.setattr(compiled, "_compiles", lambda device: True)
    block = compiled._run_block
    block = torch.compile(block, backend="aot_eager", fullgraph=True) if traces else block
    monkeypatch.setattr(compiled, "_compiled_block", lambda may_break: block)
