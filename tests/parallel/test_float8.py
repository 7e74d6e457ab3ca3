"""Padding the tokens for float8 changes no value."""

import pytest
import torch

from bytelatent.parallel.float8 import use_float8
from tests.helpers import random_decoder


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_any_number_of_tokens_gives_the_values_of_torchaos_unpadded_matmul(recipe):
    model = random_decoder()
    use_float8(model, recipe, torch.device("cpu"))
    layer = model.layers["0"].feed_forward.down
    ours, x = layer.matmul, torch.randn(3, 7, 48, requires_grad=True)
    incoming = torch.randn(3, 7, 32)

    def with_gradients(y):
        return y, *torch.autograd.grad(y, (x, layer.weight), incoming)

    unpadded = ours.function.apply(x, layer.weight.t(), ours.settings, ours.config)
    torch.testing.assert_close(with_gradients(layer(x)), with_gradients(unpadded))
