"""Launch scripts of Megatron and its forks, each with the config of the model that it trains.

The settings are those that differ from the defaults of transformers' class for that family.
"""


def gpt(layers, width, heads, positions=2048):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": positions}
    return "gpt2", sizes | {"vocab_size": 50304}


def decoder(family, layers, width, heads, kv_heads, ffn_width, vocab_size, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": ffn_width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return family, sizes | {"vocab_size": vocab_size} | others


DEEPSEEK_V2_LITE = decoder(
    *("deepseek_v2", 27, 2048, 16, 16, 10944, 102400),
    q_lora_rank=None,
    moe_intermediate_size=1408,
    num_experts_per_tok=6,
    first_k_dense_replace=1,
)
MAMBA2 = {"num_hidden_layers": 64, "hidden_size": 2560, "num_heads": 80, "n_groups": 1}
MAMBA2 |= {"vocab_size": 50288, "tie_word_embeddings": True}
NEMOTRON_H = {"M": "mamba", "*": "attention", "-": "mlp"}
# The 800M hybrid of https://arxiv.org/abs/2406.07887.
HYBRID = {
    "layers_block_type": [
        NEMOTRON_H[x] for x in "M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-"
    ],
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "head_dim": 64,
    "mamba_num_heads": 32,
    "vocab_size": 256000,
}

PUBLISHED = {
    "Megatron-LM/examples": {
        "gpt3/train_gpt3_175b_distributed.sh": gpt(96, 12288, 96),
        "llama/train_llama3_8b_h100_fp8.sh": decoder("llama", 32, 4096, 32, 8, 14336, 128256),
        "mixtral/train_mixtral_8x7b_distributed.sh": ("mixtral", {}),
        "mamba/train.sh": ("nemotron_h", HYBRID),
        "megatron_fsdp/sbatch_mfsdp_deepseek_v3.sh": ("deepseek_v3", {}),
    },
    "Megatron-DeepSpeed": {
        "examples/pretrain_gpt.sh": gpt(24, 1024, 16, positions=1024),
        "examples_deepspeed/rebase/ds_pretrain_gpt_125M.sh": gpt(12, 768, 12),
        "examples_deepspeed/rebase/ds_pretrain_gpt_13B.sh": gpt(40, 5120, 40),
        "examples_deepspeed/MoE/ds_pretrain_gpt_6.7B_dense.sh": gpt(32, 4096, 32),
        "examples_deepspeed/pretrain_llama2_distributed.sh": decoder(
            "llama", 24, 2048, 16, 4, 5504, 32000
        ),
    },
    "MindSpeed-LLM/examples/mcore": {
        "deepseek2_lite/pretrain_deepseek2_lite_16b_ptd_8p.sh": DEEPSEEK_V2_LITE,
        "deepseek3/pretrain_deepseek3_671b_4k_ptd.sh": ("deepseek_v3", {}),
        "gemma2/pretrain_gemma2_9b_ptd.sh": decoder("gemma2", 42, 3584, 16, 8, 14336, 256000),
        "glm45-air/pretrain_glm45_air_106b_4k_A3_ptd.sh": (
            "glm4_moe",
            {"head_dim": 128, "attention_bias": True},
        ),
        "llama2/pretrain_llama2_13b_ptd.sh": decoder("llama", 40, 5120, 40, 40, 13824, 32000),
        "minimax27/pretrain_minimax27_229b_4K_A3_ptd.sh": ("minimax_m2", {}),
        "phi35/pretrain_phi35_mini_A3_ptd.sh": ("phi3", {}),
        "qwen25/pretrain_qwen25_72b_32k_ptd.sh": decoder("qwen2", 80, 8192, 64, 8, 29568, 152064),
        "qwen3/pretrain_qwen3_0point6b_4K_ptd.sh": decoder(
            "qwen3", 28, 1024, 16, 8, 3072, 151936, tie_word_embeddings=True
        ),
        "qwen3_moe/pretrain_qwen3_30b_a3b_4K_ptd.sh": (
            "qwen3_moe",
            {"num_hidden_layers": 48, "head_dim": 128},
        ),
        "qwen3_next/pretrain_qwen3_next_80b_16K_A3_ptd.sh": ("qwen3_next", {}),
    },
    "MindSpeed-LLM/tests/pipeline/legacy": {"mamba2/mamba2_2.7b_tp1_pp1.sh": ("mamba2", MAMBA2)},
}
