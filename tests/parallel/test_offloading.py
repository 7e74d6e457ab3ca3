"""Offloaded activations come back right, a block ahead of their use."""

from functools import partial

import torch
from torch import nn

from bytelatent.parallel import offloading


class Block(nn.Linear):
    def forward(self, x):
        left, right = super().forward(x).chunk(2, -1)  # two views of one storage
        return torch.cat([left.sin() * right, left * right.T.cos().T], -1)


def stack(is_offloaded):
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(8, 8) for _ in range(4)))
    for block in blocks if is_offloaded else ():
        block.forward = partial(offloading.offloaded(Block.forward), block)
    return blocks


def test_passes_that_interleave_or_run_twice_get_the_plain_gradients():
    def gradients(blocks):
        first, second = (blocks(torch.randn(3, 8)).sum() for _ in range(2))
        first.backward(retain_graph=True)
        third = blocks(torch.randn(3, 8)).sum()
        for loss in (second, first, third):
            loss.backward()
        return [parameter.grad for parameter in blocks.parameters()]

    torch.testing.assert_close(gradients(stack(True)), gradients(stack(False)), rtol=0, atol=0)


def test_the_device_holds_the_block_in_its_backward_pass_and_the_next_one(monkeypatch):
    calls, present = [], []
    begin_forward = offloading._OFFLOADER.begin_forward
    monkeypatch.setattr(
        offloading._OFFLOADER,
        "begin_forward",
        lambda block: calls.append(begin_forward(block)) or calls[-1],
    )

    def note_present(_):
        has_any = [any(s._raw is not None for s in call.storages.values()) for call in calls]
        present.append([number for number, has in enumerate(has_any) if has])

    blocks = stack(True)
    for block in blocks:
        block.weight.register_hook(note_present)
    _other_microbatch, loss = (blocks(torch.randn(3, 8)).sum() for _ in range(2))
    loss.backward(retain_graph=True)
    assert present == [[6, 7], [5, 6], [4, 5], [4]]
