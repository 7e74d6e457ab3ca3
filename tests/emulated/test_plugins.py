"""The files of examples/, on the CUDA path."""

import pytest

from tests.emulated.steady import assert_infers, assert_steady, later_updates
from tests.plugins.files import example

pytestmark = pytest.mark.emulated
DENSE = ["+experiment=large_lm", "model.n_layers=2"]


def test_a_mixer_trains_compiled_and_generates_without_waiting(tmp_path):
    settings = [*DENSE, *example("gated_recurrence")]
    assert_steady(later_updates(tmp_path, settings, ranks=2, updates=1))
    assert_infers(settings)


def test_an_own_optimizer_waits_once_a_step(tmp_path):
    assert_steady(later_updates(tmp_path, [*DENSE, *example("lion")], ranks=2, updates=1), waits=1)
