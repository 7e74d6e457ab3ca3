"""The keys of NeMo Automodel's recipes, and the models that their names stand for."""

from bytelatent.convert.tables import DASHBOARDS, Table

TABLE = Table(
    copied={
        "seed": "seed",
        "rng.seed": "seed",
        "step_scheduler.global_batch_size": "data.global_batch_size",
        "step_scheduler.local_batch_size": "data.batch_size",
        "step_scheduler.ckpt_every_steps": "checkpoint.dump.every",
        "step_scheduler.val_every_steps": "checkpoint.eval.every",
        "step_scheduler.log_remote_every_steps": "logging.freq",
        "step_scheduler.max_steps": "steps",
        "dist_env.timeout_minutes": "distributed.timeout_minutes",
        "distributed.tp_size": "distributed.tp_size",
        "distributed.cp_size": "distributed.cp_size",
        "distributed.pp_size": "distributed.pp_size",
        "distributed.ep_size": "distributed.ep_size",
        "distributed.dp_replicate_size": "distributed.dp_replicate",
        "distributed.activation_checkpointing": "distributed.full_activation_checkpointing",
        "distributed_config.activation_checkpointing": "distributed.full_activation_checkpointing",
        "compile.enabled": "distributed.compile",
        "model.pretrained_model_name_or_path": "init_from",
        "model.canvas_length": "model.diffusion.canvas_length",
        "model.self_conditioning": "model.diffusion.self_conditioning",
        "model.freeze_router": "model.routing.frozen",
        "model.backend.fake_balanced_gate": "model.routing.force_balance",
        "dllm.block_size": "model.diffusion.canvas_length",
        "dllm.eps": "objective.min_noise",
        "dllm.pad_seq_len_divisible": "data.pad_to_multiple",
        "dataloader.collate_fn.pad_seq_len_divisible": "data.pad_to_multiple",
        "dataset.seq_length": "data.seq_len",
        "optimizer.lr": "optim.lr",
        "optimizer.eps": "optim.epsilon",
        "optimizer.weight_decay": "optim.weight_decay",
        "clip_grad_norm.max_norm": "optim.clip",
        "peft.dim": "lora.rank",
        "peft.alpha": "lora.alpha",
        "peft.dropout": "lora.dropout",
        "validation_dataset.num_samples_limit": "eval.validation.max_steps",
        "validation_dataset.limit_dataset_samples": "eval.validation.max_steps",
    },
    derived={
        "objective.name": "recipe dllm.mode",
        "epochs": "step_scheduler.num_epochs",
        "init_from": "model._target_",
        "model.attn_impl": "model.backend.attn model.attn_implementation",
        "model.diffusion.canvas_length": "dllm.pad_block_size",
        "data.sources": """dataset._target_ dataset.path_or_dataset dataset.path_or_dataset_id
            dataset.dataset_name dataset.name dataset.split dataset.column_mapping.*""",
        "data.loss_on": "dataset.mask_history",
        "data.shuffle": "dataloader.shuffle",
        "data.packing": "packed_sequence.packed_sequence_size",
        "data.tokenizer": "dataset.tokenizer.pretrained_model_name_or_path",
        "data.batch_size": "distributed.pipeline.pp_microbatch_size",
        "optim.name": "optimizer._target_",
        "optim.beta1": "optimizer.betas",
        "optim.scheduler": "lr_scheduler.lr_decay_style lr_scheduler.lr_decay_steps",
        "optim.warmup": "lr_scheduler.lr_warmup_steps lr_scheduler.init_lr",
        "optim.lr_min_ratio": "lr_scheduler.min_lr",
        "lora.rank": "peft._target_",
        "lora.targets": "peft.target_modules peft.match_all_linear",
        "lora.quantize": "quantization.load_in_4bit",
        "distributed.fsdp_type": "distributed.strategy",
        "distributed.pp_schedule": "distributed.pipeline.pp_schedule",
        "distributed.layers_per_stage": "distributed.pipeline.layers_per_stage",
        "distributed.round_stages": "distributed.pipeline.round_virtual_stages_to_pp_multiple",
        "distributed.model_dtype": "distributed.mp_policy.param_dtype",
        "distributed.gradient_dtype": "distributed.mp_policy.reduce_dtype",
        "distributed.float8": "fp8.enabled fp8.recipe_name",
        "launcher.nodes": "ci.nodes distributed.dp_size",
        "checkpoint.dump.keep": "checkpoint.enabled",
        "eval.enabled": "validation_dataset._target_",
    },
    idle={
        "It picks a kernel or a way to communicate, and leaves the mathematics alone.": """
            model.backend.* model.use_liger_kernel model.use_sdpa_patching model.use_cache
            model.force_hf model.output_hidden_states dist_env.* distributed._target_
            distributed.sequence_parallel distributed.moe.* distributed.defer_fsdp_grad_sync
            distributed.offload_policy* distributed.pipeline.patch_* distributed_config.*
            peft.use_triton compile.* fp8.* quantization.bnb_4bit_compute_dtype
            quantization.bnb_4bit_quant_storage quantization.bnb_4bit_use_double_quant
            optimizer.foreach optimizer.fused step_scheduler.gc_every_steps""",
        "Master weights and losses are always in fp32.": """model.torch_dtype
            distributed.mp_policy.* distributed.autocast_dtype optimizer.master_weights""",
        "The loss is divided once, by the global count of its tokens.": (
            "distributed.pipeline.scale_grads_in_schedule"
        ),
        "No code is run from a model's files.": "*.trust_remote_code",
        "Checkpoints go into the run folder, and apps.export writes safetensors.": "checkpoint.*",
        "The model decides it.": "dllm.vocab_size dataset.tokenizer._target_",
        "seed decides every draw, on any layout.": "rng.* dataset.shuffle_seed",
        "The loader shifts, cuts and pads as the objective needs.": """dataloader._target_
            dataloader.collate_fn dataloader.collate_fn._target_ dataloader.num_workers
            dataloader.pin_memory dataloader.drop_last dataset.unshifted dataset.truncation
            dataset.padding dataset.start_of_turn_token""",
        "Validation uses the source's held-out split.": """validation_dataset.*
            validation_dataloader.*""",
        DASHBOARDS: "wandb.* mlflow.* comet.*",
        "It only affects what is profiled or tested.": "ci.* nvtx",
    },
    unsupported={
        "The loss is the mean cross-entropy of the supervised tokens.": (
            "loss_fn._target_=maskedcrossentropy|fusedlinearcrossentropy|chunkedcrossentropy"
            "|teparallelcrossentropy dataset.answer_only_loss_mask=true"
        ),
        "A source is read whole. Cut the file instead.": """dataset.num_samples_limit
            dataset.limit_dataset_samples""",
        "Packed examples are never split.": "packed_sequence.split_across_pack=false",
        "LoRA is plain, with dropout on its input.": """peft.use_dora=false
            peft.dropout_position=pre peft.exclude_modules""",
        "Frozen weights are quantized to NF4 only.": """quantization.load_in_8bit=false
            quantization.bnb_4bit_quant_type=nf4""",
        "Automodel's checkpoints are not read. Give the weights in Hugging Face's format as "
        "init_from=..., and ignore this key.": "checkpoint.restore_from",
        "There is no AMSGrad.": "optimizer.amsgrad=false",
        "There is no distillation.": "teacher_model.* kd_ratio kd_loss_fn.*",
        "There is no quantization-aware training.": "qat.*",
    },
)

# A pattern for a model's name -> its family, or None for a relative that we lack. The first counts.
FAMILIES = {
    r"llama-?4|vision|-vl\b|omni|llava|phi.*(moe|small)": None,
    r"gemma-?3n|olmo.*hybrid|nemotron.*super": None,
    r"nemotron-h\b|nemotron-nano-\d+b-v2|nemotron-3-nano": "nemotron_h",
    r"qwen3[._]5.*-a\d+b": "qwen3_5_moe_text",
    r"qwen3[._]5": "qwen3_5_text",
    r"qwen3.*next": "qwen3_next",
    r"qwen3[._]\d|nemotron": None,
    r"gemma-3-": "gemma3_text",
    r"olmo-2-": "olmo2",
    r"olmo-3[-.]": "olmo3",
    r"smollm3": "smollm3",
    r"glm-4\.[567](-air)?(-base)?$": "glm4_moe",
    r"deepseek-(coder-)?v2": "deepseek_v2",
    r"gpt-oss": "gpt_oss",
    r"mamba2|mamba-codestral": "mamba2",
    r"granite-4\.0": "granitemoehybrid",
    r"mistral.*(3\.[12]|small-4|large-3)|deepseek-v3\.2": None,
    r"diffusion-?gemma": "diffusion_gemma",
    r"minimax-m2": "minimax_m2",
    r"qwen3.*-a\d+b": "qwen3_moe",
    r"qwen3": "qwen3",
    r"qwen(1\.5|2).*(moe|-a\d+b)": "qwen2_moe",
    r"qwen(1\.5|2)|qwq|distill-qwen": "qwen2",
    r"llama|smollm2?-|deepseek-(llm|coder-\d)|vicuna|\byi-|falcon3": "llama",
    r"deepseek-(v3|r1)|moonlight|kimi-k2-": "deepseek_v3",
    r"mixtral": "mixtral",
    r"mistral|zephyr": "mistral",
    r"gemma-2-": "gemma2",
    r"phi-[34]": "phi3",
    r"gpt2": "gpt2",
    r"bloom": "bloom",
}
# The models whose very sizes a preset has. With it, the run can be planned and shrunk offline.
PRESETS = {
    r"minimax-m2": "minimax_m2",
    r"diffusiongemma-26b": "diffusion_gemma_26b",
    r"deepseek-(v3|r1)(?!.*(distill|qwen))": "deepseek_v3",
    r"qwen3-30b-a3b$": "qwen3_moe_30b",
    r"qwen3-0\.6b$": "qwen3_600m",
    r"mixtral-8x7b": "mixtral_8x7b",
    r"llama-3\.2-1b": "llama3_1b",
    r"gemma-2-2b": "gemma2_2b",
    r"smollm2-135m": "smollm2_135m",
}
