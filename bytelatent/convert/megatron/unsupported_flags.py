"""The flags that ask for what no run here does, each with the values at which it asks nothing."""

# A method that we do not have -> the flags that turn it on.
LACKING = {
    "DeepSeek's sparse attention": "enable-dsa-indexer use-sparse-flash-attn",
    "DeepSeek-V4's compressed attention": "kv-compress compress-ratios o-lora-rank",
    "hyper-connections": "enable-mhc enable-mhc-connections",
    "routing by hashes of tokens": "n-hash-layers=0",
    "experts that compute nothing": "num-zero-experts=0",
    "LongCat's scaled latents": "enable-mla-scale-q-lora enable-mla-scale-kv-lora",
    "experts in a latent space": "moe-latent-size",
    "DeepSpeed's residual experts": "mlp-type=standard",
    "experts that start from a dense model": "moe-use-upcycling",
    "one balance loss for all layers together": "use-global-aux-loss",
    "a clamp in plain SwiGLU": "swiglu-limit=0",
    "a curriculum of examples": "data-efficiency-curriculum-learning",
    "random dropping of tokens in layers": "random-ltd",
    "fill-in-the-middle": "fim-data",
    "quantization-aware training": "qat-scheme",
    "training in 4 bits": "fp4-format fp4-param-gather",
    "optimizer states in 8 bits": "use-bnb-optimizer quant-states=fp32 quant-grads",
    "ModelOpt's quantization and distillation": """modelopt-enabled export-quant-cfg
        export-kd-teacher-load export-kd-cfg""",
    "retrieval": "retro-add-retriever",
}

UNSUPPORTED = {
    "The decoder always ends in a norm, and no family that we load lacks it.": "no-post-layer-norm",
    "Attention is causal. Only encoders look ahead.": "next-tockens=0",
    "A shared expert's gate is one number for each token, as in Qwen's models.": (
        "shared-expert-gate-output-dimension=1"
    ),
    "The critic is a head on the policy, and is updated with it.": """critic-mini-batch-size=1
        critic-update-epochs=1""",
    "objective.rollout.minibatches sets how much is sampled at once.": "num-samples-per-step=1",
    "Rewards apply to every source. One in objective.reward.functions may abstain for some.": (
        "dataset-category"
    ),
    "A tokenizer's files decide how it works. Save a changed copy instead.": "tokenizer-kwargs",
    "No example is longer than data.seq_len. Raise that.": "no-cut-token",
    "A reward model reads the whole reply. objective.reward.function can read a part.": (
        "extract-content-for-reward=false"
    ),
    "Masks follow from documents, windows and branches.": "adaptive-cp-manually-set-mask-list",
    "Only Adam is converted.": "optimizer=adam",
    "A branch is added to the stream as it was before its norm.": (
        "apply-residual-connection-post-layernorm"
    ),
    "Matrices start from a truncated normal distribution.": "init-method-xavier-uniform",
    "Lists of sources in files are not read. Ignore it, and give data.sources.": """
        data-args-path per-split-data-args-path train-weighted-split-paths-path""",
    "The sizes in a Megatron checkpoint are not read. Give them as flags.": "use-checkpoint-args",
    "It leaves no training to convert.": "skip-train eval-only=false|0 inference ds-inference",
    "Pretraining counts steps or tokens, not epochs.": "train-data-exact-num-epochs",
    "No step is skipped on request.": "skip-train-iteration-range iterations-to-skip",
    "The order of the data follows from the seed, not from an index file.": "train-*idx-path",
    "Pretraining puts the same loss on every token.": """loss-on-targets-only
        reweight-loss-based-on-position-frequency""",
    "New tokens have names here, in data.added_tokens.": "vocab-extra-ids=0",
    "Of post-training, MindSpeed's is converted. Start from our experiments.": """
        sft perform-rl-step""",
}
UNSUPPORTED |= {f"We do not have {method}.": flags for method, flags in LACKING.items()}
