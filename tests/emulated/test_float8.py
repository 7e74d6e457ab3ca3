"""float8 takes any number of tokens."""

import pytest

from tests.emulated.training import watch_steady_update

pytestmark = pytest.mark.emulated

ODD_TOKENS = "data.seq_len=22 model.n_layers=1"


def float8_matmuls(seen):
    return sum("fp8" in matmul.name for matmul in seen.matmuls)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_tokens_need_not_divide_by_16(recipe, gpu, tmp_path):
    seen = watch_steady_update(gpu, tmp_path, f"float8={recipe} {ODD_TOKENS}")
    assert float8_matmuls(seen) >= 8  # both gradients of at least four matrices
    assert seen.host_syncs == 0


def test_it_compiles_under_fsdp_and_tensor_parallelism(gpu, tmp_path):
    gpu.join(ranks=4)
    layout = "compile=true tp_size=2 data.global_batch_size=4 data.doc_masking=false"
    seen = watch_steady_update(gpu, tmp_path, f"float8=rowwise {ODD_TOKENS} {layout}")
    assert float8_matmuls(seen) >= 8
    assert (seen.host_syncs, seen.compilations) == (0, 0)
