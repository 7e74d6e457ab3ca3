"""The keys of MindSpeed-LLM's train_fsdp2.py."""

from bytelatent.convert.tables import Table

TABLE = Table(
    copied={
        "data.cutoff_len": "data.seq_len",
        "parallel.tp_size": "distributed.tp_size",
        "parallel.cp_size": "distributed.cp_size",
        "parallel.ep_size": "distributed.ep_size",
        "training.per_device_train_batch_size": "data.batch_size",
        "training.seed": "seed",
        "training.lr": "optim.lr",
        "training.weight_decay": "optim.weight_decay",
        "training.adam_beta1": "optim.beta1",
        "training.adam_beta2": "optim.beta2",
        "training.adam_epsilon": "optim.epsilon",
        "training.deterministic": "distributed.deterministic",
        "training.profile": "profiling.run",
        "parallel.recompute": "distributed.full_activation_checkpointing",
    },
    derived={
        "init_from": "model.model_name_or_path model.model_id model.train_from_scratch",
        "data.tokenizer.path": "model.tokenizer_name_or_path",
        "objective.name": "training.stage data.data_manager_type",
        "data.sources": "data.dataset data.dataset.file_name data.dataset_dir data.max_samples",
        "data.split": "data.split",
        "data.add_eos": "data.append_eod",
        "data.doc_masking": "data.reset_attention_mask",
        "data.packing": "data.packing data.neat_packing",
        "data.loss_on": "data.mask_history",
        "data.enable_thinking": "data.enable_thinking",
        "data.shuffle": "training.disable_shuffling",
        "data.global_batch_size": "training.gradient_accumulation_steps parallel.fsdp_size",
        "steps": "training.max_steps",
        "epochs": "training.num_train_epochs",
        "optim.name": "training.optimizer",
        "optim.clip": "training.max_grad_norm",
        "optim.scheduler": "training.lr_scheduler_type",
        "optim.warmup": "training.warmup_ratio",
        "optim.lr_min_ratio": "training.min_lr",
        "model.routing.balance_loss": "training.router_aux_loss_coef",
        "model.routing.force_balance": "optimization.fix_router",
        "distributed.ulysses_size": "parallel.cp_type",
        "distributed.model_dtype": "parallel.param_dtype",
        "distributed.gradient_dtype": "parallel.reduce_dtype",
        "distributed.float8": "model.quant_recipe_name",
        "checkpoint.dump.every": "training.save_steps",
        "checkpoint.dump.keep": "training.save_total_limit",
        "logging.freq": "training.logging_steps",
    },
    idle={
        "It picks a kernel or a way to communicate, and leaves the mathematics alone.": """
            optimization.use_* optimization.moe_grouped_gemm optimization.*chunk*
            model.init_model_with_meta_device parallel.*_modules parallel.ep_fsdp_size
            parallel.ep_dispatcher parallel.reshard_after_forward parallel.*shard_placement_fn
            parallel.fsdp_implementation parallel.tp_colwise parallel.tp_rowwise
            parallel.*_prefetch parallel.*chunk*""",
        "It tunes float8, of which distributed.float8 has two fixed recipes.": """model.quant_*
            model.*low_precision_all_gather*""",
        "No code is run from a model's files.": "model.trust_remote_code",
        "Downloads and indexes go into the caches.": "model.cache_dir model.*_hub_token",
        "The loader indexes, cuts and pads by itself, the same on any layout.": """
            training.dataloader_* data.overwrite_cache data.preprocessing_* data.dataloader_type
            data.*shared* data.create_attention_mask_in_dataloader model.use_fast_tokenizer""",
        "A record's fields tell its shape.": "data.dataset.formatting",
        "The tokenizer's chat template is used, or data.chat_template.": "data.template",
        "The loss is always a mean over the tokens of the global batch.": (
            "training.calculate_per_token_loss"
        ),
        "It weighs a loss that none of the families that convert has there.": """
            *.indexer_loss_coeff training.mtp_loss_scaling_factor""",
        "Checkpoints go into the run folder, and apps.export writes safetensors.": """
            training.output_dir training.save_*""",
        "It only affects what is logged or profiled.": "training.log_* training.profile_*",
    },
    unsupported={
        "Only the assistant's turns are supervised.": "data.train_on_prompt=false",
        "Attention is causal, over the whole row.": """optimization.next_tokens=0
            optimization.pre_tokens=1048576""",
        "New tokens are named in data.added_tokens and data.added_special_tokens.": """
            model.add_tokens model.add_special_tokens model.resize_vocab=false""",
        "MindSpeed's checkpoints are not read. Give the weights in Hugging Face's format as "
        "init_from=..., and ignore this key.": "training.resume_from_checkpoint",
    },
)
