import pytest
import torch
import transformers

from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.pretrained.hf.tokenizer_export import export_tokenizer

CANVAS, WINDOW, VOCABULARY = 8, 6, 260
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 28,
    "pad_token_id": None,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 2,
    "sliding_window": WINDOW,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
    "rms_norm_eps": 0.02,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 731.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 97.0}
        | {"partial_rotary_factor": 0.25},
    },
}
VISION = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
VISION |= {"position_embedding_size": 4, "use_clipped_linears": True}


def reload(folder):
    model, notes = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER
    )
    assert not any(notes.values()), notes
    return model


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """A folder with large random weights, uneven gains and scales, and the byte tokenizer."""
    config = transformers.DiffusionGemmaConfig(
        text_config=TEXT, vision_config=VISION, canvas_length=CANVAS, image_token_id=3
    )
    model = transformers.DiffusionGemmaForBlockDiffusion(config)
    generator = torch.Generator().manual_seed(0)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    for _, tensor in [*model.named_parameters(), *scalars]:
        tensor.data.copy_(0.2 * torch.randn(tensor.shape, generator=generator) + (tensor.ndim == 1))
    model.save_pretrained(folder := tmp_path_factory.mktemp("gemma"))
    export_tokenizer(load_tokenizer("bytes"), True, folder)
    return folder
