"""The flags that leave a run's result as it is. `*` in a name matches any text."""

from bytelatent.convert.tables import DASHBOARDS

IDLE = {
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
        mamba-chunk-size use-triton-gdn no-enable-linear-qkv
        use-flash-attn-* use-fused-* use-triton-* no-*-fusion use-flashinfer-fused-rope
        use-tutel ds-fused-adam cpu-torch-adam create-moe-param-group disable-mem-efficient-ln
        onnx-safe enable-mla-absorb mla-down-proj-fusion longrope-freqs-type alibi-fusion-attn-type
        megatron-cp-in-bnsd te-gmm-mode te-rng-tracker use-te-* use-transformer-engine-op-fuser
        flash-attention-version *cuda-graph* disable-jit-fuser enable-experimental no-manual-gc-eval
        init-model-with-meta-device lazy-mpu-init memory-centric-tiled-linear tile-factor
        scattered-embeddings split-transformers ds-sequence-parallel-fpdt*
        moe-router-padding-for-* moe-use-legacy-grouped-gemm no-use-layer-wise-param-layout""",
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
        pp-partition-method no-pipeline-parallel num-gpus-for-train
        overlap-* no-overlap-* tp-comm-*
        ddp-* *-contiguous-buffers-in-* no-scatter-gather-tensors-in-pipeline use-ring-exchange-p2p
        disable-gloo-* hccl-* nccl-* use-nccl-ub use-sharp use-mc2 use-tp-pp-dp-mapping
        enable-share-memory enable-expert-tensor-parallelism force-ds-sequence-parallel
        enable-zbh1-exact-semantics moe-flex-dispatcher-* moe-enable-deepep moe-deepep-*
        moe-hybridep-* delay-wgrad-compute defer-embedding-wgrad-compute wgrad-deferral-limit
        no-align-* hierarchical-context-parallel-sizes disable-symmetric-registration
        create-all-gather-group suggested-communication-unit-size
        microbatch-group-size-per-virtual-pipeline-stage""",
    "Tensor parallelism has one dimension here, and FSDP shards across the other ranks.": """
        tp-2d tp-x tp-y use-nd-matmul nd1-dim1-size nd2-dim1-size""",
    "Pipeline stages are balanced afresh, embedding and head counted.": """
        pipeline-model-parallel-layout num-virtual-stages-per-pipeline-rank
        decoder-*-pipeline-num-layers account-for-*-in-pipeline-split standalone-embedding-stage""",
    "FSDP shards weights, gradients and the optimizer's state.": """
        use-distributed-optimizer deepspeed zero-* remote-device use-pin-memory use-megatron-fsdp
        use-custom-fsdp use-torch-fsdp2 torch-fsdp2-* megatron-fsdp-* fsdp-* *-sharding-strategy
        num-distributed-optimizer-instances enable-full-sharding-in-hsdp""",
    "DeepSpeed's file is read where it is found, and its keys are listed by themselves.": (
        "deepspeed-config"
    ),
    "It tunes recomputation or offloading, which the keys of distributed set by layer.": """
        recompute-method recompute-num-layers recompute-activation-function-num-layers
        recompute-norm-num-layers recompute-in-advance enable-recompute-layers-per-pp-rank
        checkpoint-num-layers deepspeed-activation-checkpointing partition-activations
        distribute-saved-activations moe-layer-recompute swap-modules swap-optimizer-times
        recompute-mtp-layer recompute-mtp-norm
        recompute-modules activations-checkpoint-*
        distribute-checkpointed-activations contigious-checkpointing synchronize-each-layer
        swap-layer-input offload-modules fine-grained-activation-offloading cpu-offloading-*
        optimizer-offload-fraction use-torch-optimizer-for-cpu-offload no-pin-cpu-*""",
    "The head always works in chunks.": "output-layer-slice-num loss-compute-mode loss-chunk-size",
    "Norms, softmaxes, routers and gradient sums are in fp32, and bf16 needs no loss scale.": """
        input-layernorm-in-fp32 attention-softmax-in-fp32 router-gating-in-fp32 moe-router-dtype
        accumulate-allreduce-grads-in-fp32 loss-scale initial-loss-scale min-loss-scale
        loss-scale-window hysteresis no-query-key-layer-scaling apply-query-key-layer-scaling
        rmsnorm-weight-in-fp32 topk-softmax-in-fp32
        moe-revert-type-after-topk
        init-norm-weight-in-fp32 embedding-weights-in-fp32 fp16-lm-cross-entropy
        fp32-residual-connection disable-bf16-reduced-precision-matmul
        use-precision-aware-optimizer main-grads-dtype main-params-dtype""",
    "It tunes float8, of which distributed.float8 has two fixed recipes.": """
        fp8-* no-fp8-* no-use-gmm-fp8 first-last-layers-bf16 num-layers-at-*-in-bf16
        keep-fp8-transpose-cache reuse-grad-buf-for-mxfp8-param-ag""",
    "It only tunes a method that another flag turns on.": """
        index-* indexer-* no-use-sparse-c8-indexer apply-rope-no-in-complex scale-fmt hc-* o-groups
        sliding-window-size original-seq-len rope-factor compress-rope-theta max-batch-size mtp-spec
        muon-* sgd-momentum fim-*-rate fim-rate fim-*-token qat-quant-block-size tiktoken-* retro-*
        kd-alpha-ce export-* enable-gpt-oss""",
    "The teacher's own files give its sizes.": """num-layers-teacher hidden-size-teacher
        num-attention-heads-teacher num-experts-teacher""",
    "The loss is always a mean over the tokens of the global batch.": "calculate-per-token-loss",
    "Either pairing of rotary dimensions gives the same models.": "rotary-interleaved",
    "The other flags decide it.": "attention-mask-type cp-attention-mask-type",
    "Passing it turns the router's noise off, which is the default here.": "input-jitter",
    "Checkpoints go into the run folder, in one format that opens under any layout.": """
        save ckpt-format use-mp-args-from-checkpoint-args no-save-optim no-save-rng no-load-optim
        no-load-rng async-save auto-detect-ckpt-format exit-on-missing-checkpoint
        override-opt-param-scheduler use-checkpoint-opt-param-scheduler load-checkpoint-loosely
        refer-model-iter lora-ckpt-filter qlora-save-dequantize md5-validate
        ckpt-* no-ckpt-*
        dist-ckpt-* use-dist-ckpt *-persistent-ckpt-* non-persistent-* async-ckpt-* async-strategy
        save-retain-interval universal-checkpoint load-tag no-load-lr-state reset-iteration
        override-lr-scheduler use-checkpoint-lr-scheduler verify-integrity
        no-use-tokenizer-model-from-checkpoint-args""",
    "init_from reads a Hugging Face folder as it is, and apps.export writes one.": """
        enable-hf2mg-convert model-type-hf enable-mg2hf-convert only-convert-last-checkpoint
        mg-save-dir hf-save-dir hf-cfg-dir save-layer-by-layer save-lora-to-hf""",
    "A run saves when it is told to stop, and launcher.max_restarts resubmits it.": """
        exit-signal* kill-switch-* adlr-autoresume* inprocess-* enable-ft-package calc-ft-timeouts
        enable-high-availability enable-hbmfault-repair enable-worker-reboot
        enable-elastic-training distributed-optimizer-no-replica rerun-mode ft-num-warmup-iters""",
    "The loader indexes, shuffles, cuts and pads by itself, the same on any layout.": """
        data-impl data-cache-path num-workers dataloader-type no-shared-storage no-mmap-bin-files
        variable-seq-lengths no-pad-to-seq-lengths full-shuffle-instruction-dataset padded-samples
        tokenizer-padding-side tokenizer-not-use-fast
        return-document-ids dataset-additional-keys trust-remote-code mmap-warmup dataset-impl
        object-storage-cache-path mid-level-dataset-surplus per-dataset-sequences-path
        no-data-sharding repeated-dataloader return-data-index valid-num-workers dataloader-*-load
        dataloader-defer-npy-index-mmap num-dataset-builder-threads workers n-subs output-prefix
        cache-dir overwrite-cache streaming tokenizer-hf-no-use-fast""",
    "Validation has its own batches, and no run scores a test set.": """
        eval-global-batch-size eval-micro-batch-size test-data-path test-weighted-split-paths*""",
    "The tokenizer's chat template is used, or the Jinja file in data.chat_template.": """
        prompt-type prompt-type-path hf-chat-template""",
    "Rollouts are always sampled, a global batch at a time.": """
        do-sample rollout-batch-size shuffle-minibatch""",
    "It is for inference, which apps.generate and apps.eval have their own keys for.": """
        task max-length add-eos-token use-kv-cache history-turns inference-* max-tokens-to-oom""",
    "It only affects what is logged or profiled.": """profile-ranks profile-export-type
        profile-level profile-data-simplification profile-with-stack profile-with-memory
        profile-record-shapes profile-with-cpu profile-save-path log-throughput log-params-norm
        log-num-zeros-in-grad log-progress timing-log-level moe-per-layer-logging
        no-check-for-nan-in-loss-and-grad
        log-* no-log-* logging-level timing-log-*
        no-barrier-with-level-1-timing profile-* use-pytorch-profiler pytorch-profiler-* nvtx-ranges
        record-memory-history memory-snapshot-path *straggler* codecarbon-dir check-for-*
        check-weight-hash-* te-comparison-* run-workload-inspector-server
        result-rejected-tracker-filename dump-param-to-param-group-map""",
    DASHBOARDS: """tensorboard-dir tensorboard-queue-size tensorboard-log-interval
        log-timers-to-tensorboard log-batch-size-to-tensorboard log-validation-ppl-to-tensorboard
        log-memory-to-tensorboard wandb-project wandb-exp-name wandb-save-dir
        use-wandb wandb-*
        tensorboard-* *one-logger* app-tag-* otel-*""",
}
