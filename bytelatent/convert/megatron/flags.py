"""The status of each flag. The converter and docs/converting.md both come from this."""

from bytelatent.convert.tables import DASHBOARDS, Table

_COPIED = {
    "hidden-size": "model.dim",
    "num-layers": "model.n_layers",
    "num-attention-heads": "model.n_heads",
    "kv-channels": "model.head_dim",
    "num-key-value-heads": "model.n_kv_heads",
    "ffn-hidden-size": "model.ffn_dim",
    "norm-epsilon": "model.norm_eps",
    "layernorm-epsilon": "model.norm_eps",
    "rotary-base": "model.rope_theta",
    "rope-theta": "model.rope_theta",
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
    "attention-dropout": "model.attention_dropout",
    "init-method-std": "model.init_base_std",
    "seed": "seed",
    "seq-length": "data.seq_len",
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
    "distributed-timeout-minutes": "distributed.timeout_minutes",
    "swap-attention": "distributed.offload_activations",
    "swap-optimizer": "distributed.offload_optimizer",
    "optimizer-cpu-offload": "distributed.offload_optimizer",
    "use-deter-comp": "distributed.deterministic",
    "deterministic-mode": "distributed.deterministic",
    "log-interval": "logging.freq",
    "save-interval": "checkpoint.dump.every",
    "eval-interval": "checkpoint.eval.every",
    "exit-interval": "stop.every_steps",
    "exit-duration-in-mins": "stop.after_minutes",
    "profile": "profiling.run",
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
        rotary-seq-len-interpolation-factor""",
    "model.norm": "normalization",
    "model.qk_norm": "qk-layernorm",
    "model.activation": """swiglu geglu gelu-tanh openai-gelu glu-activation no-bias-gelu-fusion
        squared-relu""",
    "model.ffn_bias": "disable-bias-linear",
    "model.qkv_bias": "add-qkv-bias",
    "model.attention_out_bias": "add-dense-bias",
    "model.residual_dropout": "hidden-dropout",
    "model.embedding_multiplier": "input-embeds-norm scale-emb embedding-multiplier-scale",
    "model.logit_multiplier": "output-multiplier-scale dim-model-base",
    "model.attention_scale": "query-pre-attn-scalar",
    "model.sliding_window": "interleave-sliding-window pre-tockens",
    "model.kv_share_factor": "cla-share-factor share-kvstates",
    "model.family": "spec",
    "model.mixers": """hybrid-override-pattern hybrid-attention-ratio hybrid-mlp-ratio
        is-hybrid-model full-attention-interval""",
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
        topk-group""",
    "model.routing": """moe-router-load-balancing-type moe-aux-loss-coeff seq-aux moe-z-loss-coeff
        moe-router-bias-update-rate moe-expert-capacity-factor moe-train-capacity-factor
        moe-token-drop-policy moe-input-jitter-eps noisy-gate-policy fix-router
        moe-router-force-load-balancing moe-device-level-aux-loss-coeff moe-comm-aux-loss-coeff""",
    "steps": "train-iters train-samples train-tokens",
    "init_from": "load pretrained-checkpoint finetune",
    "optim.clip": "clip-grad",
    "optim.lr_min_ratio": "min-lr",
    "optim.warmup": "lr-warmup-iters lr-warmup-samples lr-warmup-tokens lr-warmup-fraction",
    "optim.weight_decay_schedule": "weight-decay-incr-style start-weight-decay end-weight-decay",
    "optim.scheduler": """lr-decay-style lr-decay-iters lr-decay-samples lr-decay-tokens
        lr-wsd-decay-style lr-wsd-decay-iters lr-wsd-decay-samples""",
    "optim.moments_dtype": "o2-optimizer",
    "data.sources": "data-path mock-data",
    "data.root_dir": "aml-data-download-path",
    "data.split": "split",
    "data.ramp_up": "rampup-batch-size",
    "data.tokenizer.name": "tokenizer-type",
    "data.tokenizer.path": "tokenizer-name-or-path tokenizer-model vocab-file merge-file",
    "data.doc_masking": "reset-attention-mask reset-position-ids eod-mask-loss",
    "data.packing": "neat-pack",
    "data.shuffle": "no-shuffle",
    "data.overlong": "cut-max-seqlen",
    "data.pad_to_multiple": "pad-to-multiple-of",
    "data.enable_thinking": "enable-thinking",
    "distributed.model_dtype": "bf16 fp16",
    "distributed.gradient_dtype": "o2-gradient grad-reduce-in-bf16",
    "distributed.ulysses_size": "context-parallel-algo ulysses-degree-in-cp",
    "distributed.stage_layers": "num-layer-list",
    "distributed.layers_per_stage": "num-layers-per-virtual-pipeline-stage",
    "distributed.pp_schedule": "schedules-method",
    "distributed.full_activation_checkpointing": "checkpoint-activations recompute-granularity",
    "distributed.selective_activation_checkpointing": """recompute-activations recompute-norm
        recompute-activation-function recompute-mla-up-proj""",
    "eval.validation.max_steps": "eval-iters",
    "profiling.profile_steps": "profile-step-start profile-step-end",
    "lora": """lora-target-modules lora-r lora-alpha lora-load lora-modules-to-save qlora
        lu-lora-final-layer-index lu-lora-lr lu-lora-lr-ratio""",
    "objective.name": "stage is-instruction-dataset is-pairwise-dataset",
    "objective": """dpo-beta dpo-loss-type dpo-label-smoothing pref-ftx simpo-beta simpo-loss-type
        simpo-label-smoothing gamma-beta-ratio ref-model placeholder-token reward-tokens clip-ratio
        cliprange-value entropy-coeff kl-coef gamma lam advantage-whiten n-samples-per-prompt""",
    "objective.reward": "reward-model verifier missing-eos-penalty",
    "objective.rollout": """ppo-epochs ppo-mini-batch-size max-new-tokens max-prompt-length
        temperature top-k top-p num-gpus-for-infer inference-tensor-model-parallel-size""",
}

_IDLE = {
    "It picks a kernel or a memory layout, often Ascend's. The result is the same.": """
        use-fused-rmsnorm use-fused-swiglu use-fused-rotary-pos-emb use-fused-mlp
        use-fused-ring-attention-update use-fused-moe-token-permute-and-unpermute use-flash-attn
        use-flash-attn-v2 attention-backend lora-fusion gemm-gradient-accumulation-fusion
        jit-compile ai-framework transformer-impl use-mcore-models use-legacy-models shape-order
        sparse-mode padded-base-length mla-fa-without-pad mla-mm-split mla-fa-divide-qk
        mla-zero-memory mla-swap-core-attn-out moe-zero-memory moe-zero-memory-num-layers
        moe-unperm2-mem-optim moe-unperm2-mem-optim-swap moe-grouped-gemm moe-permute-fusion
        moe-router-fusion enable-token-rearrange-opt reuse-fp32-param skip-bias-add
        square-alibi-mask fill-neg-inf attention-mask-on-cpu no-masked-softmax-fusion
        no-gradient-accumulation-fusion no-bias-dropout-fusion no-bias-swiglu-fusion no-rope-fusion
        no-persist-layer-norm cross-entropy-loss-fusion cross-entropy-fusion-impl
        abort-on-unmet-fused-kernel-constraints no-create-attention-mask-in-dataloader
        lora-register-forward-hook manual-gc manual-gc-interval empty-unused-memory-level
        use-cpu-initialization mtp-mem-efficient-logits moe-pad-expert-input-to-capacity
        mamba-chunk-size use-triton-gdn no-enable-linear-qkv""",
    "It arranges or overlaps messages between ranks. The result is the same.": """
        use-ascend-mc2 use-ascend-coc coc-fused-kernel coc-parallel-num hccl-group-buffer moe-zerc
        moe-fb-overlap moe-alltoall-overlap-comm moe-allgather-overlap-comm
        moe-shared-expert-overlap moe-permutation-async-comm moe-token-dispatcher-type
        moe-tp-extend-ep expert-tensor-parallel-size mla-up-proj-tp-overlap dualpipev-dw-detach
        use-cp-send-recv-overlap cp-window-size cp-comm-type kv-head-repeat-before-uly-alltoall
        adaptive-cp-without-coarse adaptive-cp-dynamic-attn-mask adaptive-cp-only-reschedule
        enable-overlap-ag-with-matmul
        enable-overlap-matmul-with-rs enable-backward-overlap-ag-with-matmul overlap-grad-reduce
        overlap-param-gather tp-comm-overlap sequence-parallel distributed-backend local-rank
        no-async-tensor-model-parallel-allreduce sync-tp-duplicated-parameters DDP-impl
        pp-partition-method no-pipeline-parallel num-gpus-for-train""",
    "Tensor parallelism has one dimension here, and FSDP shards across the other ranks.": """
        tp-2d tp-x tp-y use-nd-matmul nd1-dim1-size nd2-dim1-size""",
    "FSDP shards the optimizer's state, and DeepSpeed's own file is not read.": """
        use-distributed-optimizer deepspeed deepspeed-config zero-stage""",
    "It tunes recomputation or offloading, which the keys of distributed set by layer.": """
        recompute-method recompute-num-layers recompute-activation-function-num-layers
        recompute-norm-num-layers recompute-in-advance enable-recompute-layers-per-pp-rank
        checkpoint-num-layers deepspeed-activation-checkpointing partition-activations
        distribute-saved-activations moe-layer-recompute swap-modules swap-optimizer-times
        recompute-mtp-layer recompute-mtp-norm""",
    "The head always works in chunks.": "output-layer-slice-num loss-compute-mode loss-chunk-size",
    "Norms, softmaxes, routers and gradient sums are in fp32, and bf16 needs no loss scale.": """
        input-layernorm-in-fp32 attention-softmax-in-fp32 router-gating-in-fp32 moe-router-dtype
        accumulate-allreduce-grads-in-fp32 loss-scale initial-loss-scale min-loss-scale
        loss-scale-window hysteresis no-query-key-layer-scaling apply-query-key-layer-scaling
        rmsnorm-weight-in-fp32 topk-softmax-in-fp32""",
    "The loss is always a mean over the tokens of the global batch.": "calculate-per-token-loss",
    "Either pairing of rotary dimensions gives the same models.": "rotary-interleaved",
    "The other flags decide it.": "attention-mask-type",
    "Passing it turns the router's noise off, which is the default here.": "input-jitter",
    "Checkpoints go into the run folder, in one format that opens under any layout.": """
        save ckpt-format use-mp-args-from-checkpoint-args no-save-optim no-save-rng no-load-optim
        no-load-rng async-save auto-detect-ckpt-format exit-on-missing-checkpoint
        override-opt-param-scheduler use-checkpoint-opt-param-scheduler load-checkpoint-loosely
        refer-model-iter lora-ckpt-filter qlora-save-dequantize md5-validate""",
    "init_from reads a Hugging Face folder as it is.": "enable-hf2mg-convert model-type-hf",
    "The loader indexes, shuffles, cuts and pads by itself, the same on any layout.": """
        data-impl data-cache-path num-workers dataloader-type no-shared-storage no-mmap-bin-files
        variable-seq-lengths no-pad-to-seq-lengths full-shuffle-instruction-dataset padded-samples
        tokenizer-padding-side tokenizer-not-use-fast
        return-document-ids dataset-additional-keys handler-name trust-remote-code""",
    "The tokenizer's chat template is used, or the Jinja file in data.chat_template.": """
        prompt-type prompt-type-path hf-chat-template""",
    "Rollouts are always sampled, a global batch at a time.": """
        do-sample rollout-batch-size shuffle-minibatch""",
    "It is for inference, which apps.generate and apps.eval have their own keys for.": """
        task max-length add-eos-token use-kv-cache history-turns""",
    "It only affects what is logged or profiled.": """profile-ranks profile-export-type
        profile-level profile-data-simplification profile-with-stack profile-with-memory
        profile-record-shapes profile-with-cpu profile-save-path log-throughput log-params-norm
        log-num-zeros-in-grad log-progress timing-log-level moe-per-layer-logging
        no-check-for-nan-in-loss-and-grad""",
    DASHBOARDS: """tensorboard-dir tensorboard-queue-size tensorboard-log-interval
        log-timers-to-tensorboard log-batch-size-to-tensorboard log-validation-ppl-to-tensorboard
        log-memory-to-tensorboard wandb-project wandb-exp-name wandb-save-dir""",
}

_UNSUPPORTED = {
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
    "The warm-up starts at 0.": "lr-warmup-init=0",
    "A branch is added to the stream as it was before its norm.": (
        "apply-residual-connection-post-layernorm"
    ),
    "Matrices start from a truncated normal distribution.": "init-method-xavier-uniform",
    "Transformer Engine's fp8 rounds otherwise than distributed.float8.": "fp8-format",
    "Held-out data is a share of each source, or its *.val.* files.": """train-data-path
        valid-data-path test-data-path train-weighted-split-paths-path
        valid-weighted-split-paths-path""",
}

TABLE = Table(_COPIED, _DERIVED, _IDLE, _UNSUPPORTED, prefix="--")

# Of torchrun, deepspeed and their like.
LAUNCH_TABLE = Table(
    copied={
        "nnodes": "launcher.nodes",
        "num-nodes": "launcher.nodes",
        "nproc-per-node": "launcher.gpus_per_node",
        "num-gpus": "launcher.gpus_per_node",
    },
    derived={},
    idle={"The launcher sees to it.": "*"},
    unsupported={},
    prefix="--",
)
