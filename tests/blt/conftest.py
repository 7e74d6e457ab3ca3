import pytest
import torch
import transformers

import bytelatent as bl
from tests.posttrain.runs import tiny

TEXT = "Daenerys Targaryen is in Game of Thrones, a fantasy epic by Ω. Ñ. 马丁…\n\tEnd 42"
RULES = {
    "global": "",
    "monotonic": "rule:monotonic",
    "combined": "rule:combined,min_rise:0.01,patch_size:6",
    "capped": "max_patch_size:5,patch_size:3",
    "space": "rule:space",
    "static": "rule:static,patch_size:3",
}


def stack(width, heads, layers, theta, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
    return sizes | rope | {"intermediate_size": width + 5, "rms_norm_eps": 0.02} | more


def random_blt(vectors=2, latent=48, reads_everywhere=True, **settings):
    """With large weights and uneven norms, under which a wrong convention shows."""
    local = {"cross_attn_k": vectors, "hidden_size_global": latent}
    config = transformers.BltConfig(
        encoder_config=stack(16, 4, 2, 91.0, num_key_value_heads=2, **local),
        decoder_config=stack(16, 2, 3, 731.0, cross_attn_all_layers=reads_everywhere, **local),
        global_config=stack(latent, 4, 2, 53.0),
        patcher_config=stack(24, 2, 2, 17.0, sliding_window=5),
        cross_attn_k=vectors,
        local_attention_window_len=7,
        use_cache=False,
        encoder_hash_byte_group_vocab=101,
        max_position_embeddings=128,
        **({"patching_threshold": 5.1} | settings),
    )
    model, generator = transformers.BltForCausalLM(config), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = 0.2 * torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(noise + (parameter.ndim == 1))
    return model.eval()


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    random_blt().save_pretrained(folder := tmp_path_factory.mktemp("blt"))
    return folder


@pytest.fixture(scope="session")
def entropy_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entropy")
    bl.Trainer(tiny("blt_entropy", folder, "steps=20 optim.lr=1e-2 model.n_layers=2")).fit()
    return folder


def blt_run(folder, entropy_model, rule="global", settings="", *more):
    own = [f"model.blt.patcher={{{RULES[rule]}}}"]
    own += [f"patching.entropy_model={entropy_model}"] * (rule not in ("space", "static"))
    return tiny("blt_1b", folder, f"data.load_async=false {settings}", *own, *more)


@pytest.fixture(scope="session", params=RULES)
def trained(request, tmp_path_factory, entropy_model):
    folder = tmp_path_factory.mktemp(request.param)
    bl.Trainer(blt_run(folder, entropy_model, request.param, "steps=2 optim.lr=1e-4")).fit()
    return folder
