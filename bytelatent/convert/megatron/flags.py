"""The status of each flag. The converter and docs/converting.md both come from this."""

from bytelatent.convert.megatron.idle_flags import IDLE
from bytelatent.convert.megatron.unsupported_flags import UNSUPPORTED
from bytelatent.convert.tables import Table

_COPIED = {
    "hidden-size": "model.dim",
    "num-layers": "model.n_layers",
    "encoder-num-layers": "model.n_layers",
    "num-attention-heads": "model.n_heads",
    "kv-channels": "model.head_dim",
    "num-key-value-heads": "model.n_kv_heads",
    "ffn-hidden-size": "model.ffn_dim",
    "norm-epsilon": "model.norm_eps",
    "layernorm-epsilon": "model.norm_eps",
    "rotary-base": "model.rope_theta",
    "rope-theta": "model.rope_theta",
    "rotary-position-embeddings-theta": "model.rope_theta",
    "rotary-percent": "model.rope_fraction",
    "sliding-window": "model.sliding_window",
    "embed-layernorm": "model.embedding_norm",
    "post-norm": "model.post_norms",
    "add-rmsnorm-offset": "model.norm_offset",
    "apply-layernorm-1p": "model.norm_offset",
    "add-output-layer-bias": "model.logit_bias",
    "attn-logit-softcapping": "model.attention_softcap",
    "output-logit-softcapping": "model.logit_softcap",
    "scale-depth": "model.depth_multiplier",
    "attention-output-gate": "model.attention_gate",
    "attention-dropout": "model.attention_dropout",
    "init-method-std": "model.init_base_std",
    "embedding-init-method-std": "model.init_embedding_std",
    "seed": "seed",
    "seq-length": "data.seq_len",
    "encoder-seq-length": "data.seq_len",
    "micro-batch-size": "data.batch_size",
    "global-batch-size": "data.global_batch_size",
    "lr": "optim.lr",
    "weight-decay": "optim.weight_decay",
    "adam-beta1": "optim.beta1",
    "adam-beta2": "optim.beta2",
    "adam-eps": "optim.epsilon",
    "tensor-model-parallel-size": "distributed.tp_size",
    "pipeline-model-parallel-size": "distributed.pp_size",
    "context-parallel-size": "distributed.cp_size",
    "expert-model-parallel-size": "distributed.ep_size",
    "moe-expert-parallel-size": "distributed.ep_size",
    "distributed-timeout-minutes": "distributed.timeout_minutes",
    "swap-attention": "distributed.offload_activations",
    "swap-optimizer": "distributed.offload_optimizer",
    "optimizer-cpu-offload": "distributed.offload_optimizer",
    "cpu-optimizer": "distributed.offload_optimizer",
    "checkpoint-in-cpu": "distributed.offload_activations",
    "npu-deterministic": "distributed.deterministic",
    "use-deter-comp": "distributed.deterministic",
    "deterministic-mode": "distributed.deterministic",
    "log-interval": "logging.freq",
    "save-interval": "checkpoint.dump.every",
    "eval-interval": "checkpoint.eval.every",
    "exit-interval": "stop.every_steps",
    "exit-duration-in-mins": "stop.after_minutes",
}

_DERIVED = {
    "model.n_layers": "noop-layers",
    "model.n_kv_heads": "group-query-attention num-query-groups",
    "model.vocab_size": """padded-vocab-size pad-vocab-size-to vocab-size
        make-vocab-size-divisible-by""",
    "model.weight_tying": "untie-embeddings-and-output-weights",
    "model.max_seqlen": "max-position-embeddings",
    "model.positions": """position-embedding-type use-rotary-position-embeddings
        no-position-embedding""",
    "model.rope_fraction": "use-glm-rope partial-rotary-factor",
    "model.rope_scaling": """rope-scaling-type rope-scaling-factor rope-scaling-mscale
        rope-scaling-mscale-all-dim rope-scaling-original-max-position-embeddings beta-fast
        beta-slow rope-scaling-beta-fast rope-scaling-beta-slow low-freq-factor high-freq-factor
        original-max-position-embeddings use-rope-scaling long-factor short-factor
        rotary-seq-len-interpolation-factor long-mscale short-mscale rope-type rotary-scaling-factor
        mscale mscale-all-dim yarn-original-max-position-embeddings yarn-beta-fast yarn-beta-slow
        yarn-correction-range-round-to-int no-yarn-correction-range-round-to-int""",
    "model.rope_theta": "dynamic-factor",
    "model.norm": "normalization",
    "model.qk_norm": "qk-layernorm",
    "model.activation": """swiglu geglu gelu-tanh openai-gelu glu-activation no-bias-gelu-fusion
        squared-relu quick-geglu glu-linear-offset activation-func-clamp-value fc-type""",
    "model.attention_sinks": "softmax-type",
    "model.ffn_bias": "disable-bias-linear",
    "model.qkv_bias": "add-qkv-bias",
    "model.attention_out_bias": "add-dense-bias",
    "model.residual_dropout": "hidden-dropout",
    "model.embedding_multiplier": "input-embeds-norm scale-emb embedding-multiplier-scale",
    "model.logit_multiplier": "output-multiplier-scale dim-model-base",
    "model.attention_scale": "query-pre-attn-scalar",
    "model.sliding_window": """interleave-sliding-window pre-tockens window-size
        window-attn-skip-freq""",
    "model.kv_share_factor": "cla-share-factor share-kvstates",
    "model.family": "spec",
    "model.mixers": """hybrid-override-pattern hybrid-attention-ratio hybrid-mlp-ratio
        hybrid-layer-pattern is-hybrid-model full-attention-interval""",
    "model.part_options": """mamba-state-dim mamba-head-dim mamba-num-groups mamba-num-heads
        mamba-expand mamba-d-conv mamba-d-ssm linear-num-key-heads linear-num-value-heads
        linear-key-head-dim linear-value-head-dim""",
    "model.mtp": "mtp-num-layers num-nextn-predict-layers mtp-loss-scaling-factor",
    "model.mla": """multi-latent-attention multi-head-latent-attention q-lora-rank kv-lora-rank
        qk-head-dim qk-nope-head-dim qk-pos-emb-head-dim qk-rope-head-dim v-head-dim""",
    "model.moe": """num-experts moe-router-topk moe-ffn-hidden-size moe-intermediate-size
        n-shared-experts moe-shared-expert-intermediate-size shared-expert-gate
        first-k-dense-replace moe-layer-freq expert-interval moe-router-score-function
        moe-router-pre-softmax norm-topk-prob moe-router-topk-scaling-factor routed-scaling-factor
        moe-router-enable-expert-bias moe-router-num-groups n-group moe-router-group-topk
        topk-group topk moe-shared-expert-gate""",
    "model.routing": """moe-router-load-balancing-type moe-aux-loss-coeff seq-aux moe-z-loss-coeff
        moe-router-bias-update-rate moe-expert-capacity-factor moe-train-capacity-factor
        moe-token-drop-policy moe-input-jitter-eps noisy-gate-policy fix-router
        moe-router-force-load-balancing moe-device-level-aux-loss-coeff moe-comm-aux-loss-coeff
        moe-loss-coeff disable-moe-token-dropping moe-min-capacity moe-eval-capacity-factor
        disable-moe-top2-2nd-expert-sampling""",
    "steps": "train-iters train-samples train-tokens",
    "init_from": "load pretrained-checkpoint finetune",
    "optim.clip": "clip-grad",
    "optim.lr_min_ratio": "min-lr",
    "optim.warmup": """lr-warmup-iters lr-warmup-samples lr-warmup-tokens lr-warmup-fraction
        lr-warmup-init""",
    "optim.groups": "decoupled-lr decoupled-min-lr apply-wd-to-qk-layernorm",
    "optim.weight_decay_schedule": "weight-decay-incr-style start-weight-decay end-weight-decay",
    "optim.scheduler": """lr-decay-style lr-decay-iters lr-decay-samples lr-decay-tokens
        lr-wsd-decay-style lr-wsd-decay-iters lr-wsd-decay-samples""",
    "optim.moments_dtype": "o2-optimizer exp-avg-dtype exp-avg-sq-dtype",
    "data.sources": "data-path mock-data train-data-path train-weighted-split-paths",
    "eval.enabled": """valid-data-path valid-weighted-split-paths valid-weighted-split-paths-path
        data-path2""",
    "data.root_dir": "aml-data-download-path",
    "data.split": "split",
    "data.seq_len": "fix-sub-seq-length",
    "data.add_eos": "handler-name append-eod",
    "data.ramp_up": "rampup-batch-size step-batch-size-schedule",
    "data.tokenizer.name": "tokenizer-type",
    "data.tokenizer.path": "tokenizer-name-or-path tokenizer-model vocab-file merge-file",
    "data.doc_masking": "reset-attention-mask reset-position-ids eod-mask-loss",
    "data.packing": "neat-pack pack",
    "data.shuffle": "no-shuffle",
    "data.overlong": "cut-max-seqlen",
    "data.pad_to_multiple": "pad-to-multiple-of",
    "data.enable_thinking": "enable-thinking",
    "distributed.model_dtype": "bf16 fp16",
    "distributed.gradient_dtype": "o2-gradient grad-reduce-in-bf16 megatron-fsdp-grad-comm-dtype",
    "distributed.float8": "fp8-format fp8-recipe fp8-hybrid fp8-e4m3",
    "distributed.cp_size": "ds-sequence-parallel-size",
    "distributed.ulysses_size": "context-parallel-algo ulysses-degree-in-cp",
    "distributed.stage_layers": "num-layer-list",
    "distributed.layers_per_stage": "num-layers-per-virtual-pipeline-stage",
    "distributed.pp_schedule": "schedules-method enable-zbh1-pipeline",
    "distributed.full_activation_checkpointing": "checkpoint-activations recompute-granularity",
    "distributed.selective_activation_checkpointing": """recompute-activations recompute-norm
        recompute-activation-function recompute-mla-up-proj""",
    "eval.validation.max_steps": "eval-iters",
    "profiling.run": "profile",
    "profiling.profile_steps": "profile-step-start profile-step-end",
    "lora": """lora-target-modules lora-r lora-alpha lora-load lora-modules-to-save qlora
        lu-lora-final-layer-index lu-lora-lr lu-lora-lr-ratio""",
    "objective.name": "stage is-instruction-dataset is-pairwise-dataset kd mos",
    "objective.teacher": "load-teacher",
    "objective.label_weight": "kd-beta-ce",
    "objective.temperature": "kd-temp",
    "objective": """dpo-beta dpo-loss-type dpo-label-smoothing pref-ftx simpo-beta simpo-loss-type
        simpo-label-smoothing gamma-beta-ratio ref-model placeholder-token reward-tokens clip-ratio
        cliprange-value entropy-coeff kl-coef gamma lam advantage-whiten n-samples-per-prompt""",
    "objective.reward": "reward-model verifier missing-eos-penalty",
    "objective.rollout": """ppo-epochs ppo-mini-batch-size max-new-tokens max-prompt-length
        temperature top-k top-p num-gpus-for-infer inference-tensor-model-parallel-size""",
}

TABLE = Table(_COPIED, _DERIVED, IDLE, UNSUPPORTED, prefix="--")

# Of torchrun, deepspeed, msrun and their like.
LAUNCH_TABLE = Table(
    copied={
        "nnodes": "launcher.nodes",
        "num-nodes": "launcher.nodes",
        "nproc-per-node": "launcher.gpus_per_node",
        "num-gpus": "launcher.gpus_per_node",
        "local-worker-num": "launcher.gpus_per_node",
    },
    derived={"launcher.nodes": "worker-num"},
    idle={"The launcher sees to it.": "*"},
    unsupported={},
    prefix="--",
)
