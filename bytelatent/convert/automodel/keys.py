"""The keys of NeMo Automodel's recipes."""

from bytelatent.convert.tables import DASHBOARDS, Table

# A pattern for `key=value` -> the method that such a recipe needs, and that we lack.
OTHER_METHODS = {
    r"recipe(\._target_)?=.*For(VLM|Multimodal)": "training on pictures or sound",
    r"model\._target_=.*ImageTextToText": "training on pictures or sound",
    r"recipe(\._target_)?=Train(Eagle|DFlash|DSpark|Domino|JetSpec|Vispec)": "a drafter's training",
    r"recipe(\._target_)?=(Train(Bi|Cross)Encoder|Embedding)": "a retrieval model's training",
    r"recipe(\._target_)?=.*SequenceClassification": "sequence classification",
    r"recipe(\._target_)?=DiffusionLMSFT": "a text diffusion other than DiffusionGemma's",
    r"flow_matching\.": "flow matching",
    r"model\._target_=.*Seq2Seq": "an encoder-decoder model",
    r"qat\.enabled=[Tt]rue": "quantization-aware training",
    r"peft\.use_dora=[Tt]rue": "DoRA",
    r"neftune(\.noise_alpha)?=(?!0(\.0)?$)": "NEFTune's noise",
}

TABLE = Table(
    copied={
        "step_scheduler.global_batch_size": "data.global_batch_size",
        "step_scheduler.local_batch_size": "data.batch_size",
        "step_scheduler.ckpt_every_steps": "checkpoint.dump.every",
        "step_scheduler.val_every_steps": "checkpoint.eval.every",
        "step_scheduler.log_remote_every_steps": "logging.freq",
        "step_scheduler.max_steps": "steps",
        "distributed.tp_size": "distributed.tp_size",
        "distributed.cp_size": "distributed.cp_size",
        "distributed.pp_size": "distributed.pp_size",
        "distributed.ep_size": "distributed.ep_size",
        "distributed.dp_replicate_size": "distributed.dp_replicate",
        "model.canvas_length": "model.diffusion.canvas_length",
        "model.self_conditioning": "model.diffusion.self_conditioning",
        "model.freeze_router": "model.routing.frozen",
        "dllm.block_size": "model.diffusion.canvas_length",
        "dllm.eps": "objective.min_noise",
        "dllm.pad_seq_len_divisible": "data.pad_to_multiple",
        "dataloader.collate_fn.pad_seq_len_divisible": "data.pad_to_multiple",
        "optimizer.lr": "optim.lr",
        "optimizer.weight_decay": "optim.weight_decay",
        "clip_grad_norm.max_norm": "optim.clip",
        "peft.dim": "lora.rank",
        "peft.alpha": "lora.alpha",
        "peft.dropout": "lora.dropout",
        "validation_dataset.num_samples_limit": "eval.validation.max_steps",
        "validation_dataset.limit_dataset_samples": "eval.validation.max_steps",
        "validation_dataset.num_val_samples": "eval.validation.max_steps",
    },
    derived={
        "seed": "seed rng.seed",
        "epochs": "step_scheduler.num_epochs",
        "objective.name": "recipe recipe._target_ dllm.mode",
        "objective.teacher": "teacher_model.pretrained_model_name_or_path",
        "objective.label_weight": "kd_ratio",
        "objective.temperature": "kd_loss_fn.temperature",
        "init_from": """model._target_ model.pretrained_model_name_or_path model.load_base_model
            model.config._target_ model.config.pretrained_model_name_or_path""",
        "model.attn_impl": "model.backend.attn model.attn_implementation",
        "model.diffusion.canvas_length": "dllm.pad_block_size",
        "model.routing.force_balance": "model.backend.fake_balanced_gate",
        "model.routing.balance_loss": """model.router_aux_loss_coef
            model.config.router_aux_loss_coef""",
        "model.mtp.depth": """model.num_nextn_predict_layers model.config.num_nextn_predict_layers
            model.mtp_loss_scaling_factor model.mtp_use_repeated_layer""",
        "data.sources": """dataset._target_ dataset.path_or_dataset dataset.path_or_dataset_id
            dataset.dataset_name dataset.path dataset.paths dataset.name dataset.split
            dataset.column_mapping.* dataset.num_samples_limit dataset.limit_dataset_samples""",
        "data.seq_len": "dataset.seq_length dataset.seq_len dataset.max_sentence_len",
        "data.chat_template": "dataset.chat_template dataset.use_hf_chat_template",
        "data.loss_on": "dataset.mask_history dataset.train_on_last_turn_only",
        "data.overlong": "dataset.filter_overlong",
        "data.shuffle": "dataloader.shuffle",
        "data.packing": "packed_sequence.packed_sequence_size",
        "data.tokenizer.path": "dataset.tokenizer.pretrained_model_name_or_path",
        "data.batch_size": "distributed.pipeline.pp_microbatch_size",
        "optim.name": "optimizer._target_ optimizer.adam_w_mode",
        "optim.beta1": "optimizer.betas",
        "optim.epsilon": "optimizer.eps",
        "optim.moments_dtype": "optimizer.exp_avg_dtype optimizer.exp_avg_sq_dtype",
        "optim.lr": "lr_scheduler.max_lr",
        "optim.scheduler": """lr_scheduler.lr_decay_style lr_scheduler.lr_decay_steps
            lr_scheduler.wsd_decay_steps lr_scheduler.lr_wsd_decay_style""",
        "optim.warmup": "lr_scheduler.lr_warmup_steps lr_scheduler.init_lr",
        "optim.lr_min_ratio": "lr_scheduler.min_lr",
        "lora.rank": "peft._target_ peft.moe_rank_scaling peft.lora_A_init",
        "lora.dropout": "peft.dropout_position",
        "lora.targets": "peft.target_modules peft.exclude_modules peft.match_all_linear",
        "lora.quantize": "quantization.load_in_4bit",
        "distributed.fsdp_type": "distributed.strategy",
        "distributed.compile": "compile.enabled distributed.enable_compile",
        "distributed.async_tp": "distributed.enable_async_tensor_parallel",
        "distributed.full_activation_checkpointing": """distributed.activation_checkpointing
            distributed_config.activation_checkpointing""",
        "distributed.pp_schedule": "distributed.pipeline.pp_schedule",
        "distributed.layers_per_stage": "distributed.pipeline.layers_per_stage",
        "distributed.round_stages": "distributed.pipeline.round_virtual_stages_to_pp_multiple",
        "distributed.model_dtype": "distributed.mp_policy.param_dtype",
        "distributed.gradient_dtype": "distributed.mp_policy.reduce_dtype",
        "distributed.float8": "fp8.enabled fp8.recipe_name model.backend.te_fp8.recipe",
        "distributed.timeout_minutes": "dist_env.timeout_minutes",
        "launcher.nodes": "ci.nodes benchmark.num_nodes skypilot.num_nodes distributed.dp_size",
        "checkpoint.dump.keep": "checkpoint.enabled",
        "eval.enabled": "validation_dataset._target_",
    },
    idle={
        "It picks a kernel or a way to communicate, and leaves the mathematics alone.": """
            model.backend.* model.use_liger_kernel model.use_sdpa_patching *.use_cache
            model.force_hf model.output_hidden_states model.config.*attn_implementation*
            sdpa_method prewarm.* dist_env.* distributed._target_ distributed.sequence_parallel
            distributed.tp_plan distributed.moe.* distributed.defer_fsdp_grad_sync
            distributed.reshard_after_forward distributed.*fsdp2_* distributed.patch_*
            distributed.activation_checkpointing_scope distributed.offload_policy*
            distributed.pipeline.patch_* distributed.pipeline.pp_seq_len
            distributed.pipeline.pp_batch_size distributed.pipeline.module_fqns_per_model_part
            distributed_config.* peft.use_triton peft.use_memory_efficient_lora compile.* fp8.*
            quantization.bnb_4bit_compute_dtype quantization.bnb_4bit_quant_storage
            quantization.bnb_4bit_use_double_quant optimizer.foreach optimizer.fused
            loss_fn.chunk_len loss_fn.compile kd_loss_fn.chunk_size step_scheduler.gc_every_steps
            teacher_model.attn_implementation teacher_model.use_* teacher_model.backend.*""",
        "Master weights and losses are always in fp32.": """*model.torch_dtype model.dtype
            model.config.dtype model.config.torch_dtype distributed.mp_policy.*
            distributed.autocast_dtype distributed.pipeline.dtype optimizer.master_weight*
            optimizer.store_param_remainders optimizer.compress_state_dict peft.lora_dtype
            *loss_fn.fp32_upcast""",
        "The teacher is sharded as the student is.": """separate_meshes teacher_distributed.*
            offload_teacher_model teacher_model._target_""",
        "Automodel's recipes for text do not read it either.": """autopipeline.* parallelizer.*
            autocast.* tokenizer.* longalign""",
        "The loss is divided once, by the global count of its tokens.": (
            "distributed.pipeline.scale_grads_in_schedule"
        ),
        "Its method is turned off.": "qat.* neftune neftune.noise_alpha",
        "No code is run from a model's files.": "*.trust_remote_code",
        "Downloads and indexes go into the caches.": "*.cache_dir dataset.index_mapping_dir",
        "Checkpoints go into the run folder, and apps.export writes safetensors.": """checkpoint.*
            step_scheduler.save_checkpoint_every_epoch step_scheduler.preemption_signal""",
        "The model decides it.": """dllm.vocab_size dataset.tokenizer._target_ dataset.vocab_size
            model.config.name_or_path model.*_token_id""",
        "seed decides every draw, on any layout.": """rng.* dataset.shuffle_seed dataset.seed
            dataset.shuffle_files dataloader.seed""",
        "It shapes random tokens.": """dataset.num_samples dataset.num_sentences dataset.mean_len
            dataset.std_len""",
        "The loader shifts, cuts and pads as the objective needs.": """dataloader._target_
            dataloader.collate_fn dataloader.collate_fn._target_ dataloader.num_workers
            dataloader.batch_size dataloader.pin_memory dataloader.drop_last
            dataloader.persistent_workers dataloader.prefetch_factor dataloader.dataloader_type
            dataset.unshifted dataset.truncation dataset.padding dataset.pad_to_max_length
            dataset.fp8 dataset.batch_size dataset.start_of_turn_token dataset.splits_to_build
            dataset.mmap_bin_files dataset.num_dataset_builder_threads dataset.filter_no_assistant
            packed_sequence.packing_strategy packed_sequence.num_proc""",
        "Validation uses the source's held-out split.": """validation_dataset*
            validation_dataloader*""",
        "It only affects what is evaluated. eval.harness has lm-eval's tasks.": "tool_call_eval.*",
        "launcher says where the run goes.": "skypilot.* slurm.* nemo_run.*",
        DASHBOARDS: "wandb.* mlflow.* comet.*",
        "It only affects what is logged, profiled or tested.": """ci.* nvtx benchmark.* mfu.*
            moe_metrics.* step_scheduler.loss_average_window_steps""",
    },
    unsupported={
        "The loss is the mean cross-entropy of the supervised tokens.": (
            "loss_fn._target_=maskedcrossentropy|fusedlinearcrossentropy|chunkedcrossentropy"
            "|teparallelcrossentropy dataset.answer_only_loss_mask=true loss_fn.ignore_index=-100"
        ),
        "The divergence is KDLoss's.": "kd_loss_fn._target_=kdloss kd_loss_fn.ignore_index=-100",
        "A reply is supervised with its reasoning.": """dataset.mask_reasoning_content=false
            dataset.drop_history_reasoning_content=false""",
        "An example that is too long loses its end.": """dataset.truncate_history=false
            dataset.trim_incomplete_last_turn=false dataset.tokenizer.truncation_side=right""",
        "A hub set is read at its main revision.": "dataset.revision=main",
        "A bad record stops the run, unless data.max_bad_records allows it.": (
            "dataset.skip_invalid_samples=false"
        ),
        "A source is read whole. Cut the file instead.": "packed_sequence.max_packs",
        "Packed examples are never split.": "packed_sequence.split_across_pack=false",
        "LoRA is plain.": "peft.use_dora=false",
        "Frozen weights are quantized to NF4 only.": """quantization.load_in_8bit=false
            quantization.bnb_4bit_quant_type=nf4""",
        "Automodel's checkpoints are not read. Give the weights in Hugging Face's format as "
        "init_from=..., and ignore this key.": "checkpoint.restore_from",
        "Adam always corrects its bias, and there is no AMSGrad.": """optimizer.amsgrad=false
            optimizer.bias_correction=true""",
        "Forced balance has no noise.": "model.backend.fake_gate_noise=0",
        "Pretrained embeddings are taken as they are.": """embedding_row_repair.enabled=false
            embedding_row_repair.*""",
    },
)
