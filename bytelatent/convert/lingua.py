"""Lingua's YAML. Most of its keys, and their defaults, are ours."""

from typing import Any

from bytelatent.convert import lingua_blt, lingua_mixers
from bytelatent.convert.tables import DASHBOARDS, Table
from bytelatent.convert.translation import Request, Translation, as_number
from bytelatent.core.nested import leaves
from bytelatent.optim.config import SCHEDULES_OF_KEY

_SAME = {
    "": "name dump_dir steps seed probe_freq async_eval_gpus",
    "model.": """dim n_layers n_heads n_kv_heads head_dim ffn_dim_multiplier multiple_of norm_eps
        rope_theta weight_tying sliding_window init_base_std""",
    "data.": "root_dir batch_size seq_len n_views add_bos add_eos load_async prefetch_size",
    "optim.": "lr weight_decay epsilon beta1 beta2 clip warmup lr_min_ratio",
    "distributed.": """fsdp_type dp_replicate tp_size compile matmul_allow_tf32
        selective_activation_checkpointing""",
    "profiling.": "run mem_warmup mem_steps profile_warmup profile_steps",
    "checkpoint.": "dump.every dump.keep eval.every eval.keep",
    "logging.": "freq",
    "eval.": """harness.tasks harness.limit harness.num_fewshot validation.max_steps
        harness.apply_chat_template generator.max_tokens generator.dtype""",
}
TABLE = Table(
    copied={above + key: above + key for above, keys in _SAME.items() for key in keys.split()}
    | {"checkpoint.init_ckpt_path": "init_from", "data.tokenizer.path": "data.tokenizer.path"},
    derived={
        "data.sources": "data.sources",
        "data.tokenizer.name": "data.tokenizer.name data.tokenizer_args.name",
        "data.doc_masking": "model.attn_bias_type",
        "stop.every_steps": "max_steps",
        "model": "train_entropy_model data.patcher_args.patching_mode",
        "data.batch_size": "grad_acc_steps",
        "model.vocab_size": "model.vocab_size",
        "model.mixers": "model_type",
        "model.part_options": f"model.lru_dim_multiplier {lingua_mixers.MAMBA_KEYS}",
        "model.mtp": "model.n_future_head",
        "optim.scheduler": """optim.scheduler optim.cycle_length optim.cosine_theta optim.exp_factor
            optim.decay_fraction""",
        "distributed.model_dtype": "distributed.model_dtype",
        "distributed.float8": "distributed.float8_recipe",
    },
    idle={
        "One key, seed, decides the weights and the order of the data.": "model.seed data.seed",
        "The ranks that are left over shard the data.": "distributed.dp_shard",
        "Everything goes into the run folder.": """checkpoint.path profiling.trace_folder
            eval.name eval.dump_dir eval.ckpt_dir eval.metric_log_dir""",
        "It tunes Lingua's process, and not what is learned.": """gc_collect_freq env.*
            distributed.detect_anomaly distributed.compile_cache_size_limit
            distributed.spawn_method distributed.float8_filter debug_dynamo
            distributed.allow_bf16_reduced_precision_reduction eval.*.device eval.global_step
            eval.harness.*cache* eval.harness.check_integrity""",
        "Lingua puts data.seq_len in its place.": "model.max_seqlen",
        "The loader reads the text itself, and fills each row.": """data.preprocess_dir
            data.s3_profile data.file_format data.arrow_batch_size data.buffer_size
            data.async_persist_type data.entropy_model_name data.add_patches data.patcher_args.*
            data.max_encoder_seq_length data.pad_to_max_length data.tokenizer_args.init_kwargs.*
            model.eos_id""",
        DASHBOARDS: "logging.wandb.* eval.wandb.*",
        "It only affects what is logged.": """logging.acc_freq eval.harness.log_samples
            eval.harness.write_out eval.harness.bootstrap_iters
            eval.harness.verbosity eval.generator.show_progress""",
        "A task sets how its answers are generated.": """eval.generator.temperature
            eval.generator.top_p eval.generator.top_k eval.generator.max_gen_len
            eval.generator.max_prompt_len eval.generator.until""",
        "Each source is validated on its own held-out files.": """eval.validation.root_dir
            eval.validation.sources eval.validation.use_val_from_train_src""",
        "It tunes a kernel. The result is the same.": """model.ssm_chunk_size model.attn_impl
            model.rope_use_fp32_in_outer_product
            eval.generator.compile_prefilling eval.generator.reduce_generation_overhead""",
        "It does nothing in Lingua either.": """optim.annealing_step eval.dataset_dir
            model.init_use_depth eval_on_gpus""",
    },
    unsupported={
        "Initial weights scale with depth only as in Megatron.": "model.init_std_factor=disabled",
        "Mamba's state starts at zero.": "model.learnable_init_states=false",
        "Mamba's D is one number for each head.": "model.D_has_head_dim=false",
        "Mamba's first step sizes have no floor.": "model.init_args.dt_init_floor=0.0001",
        "Attention is causal.": "model.mask=causal",
        "The loss is a mean over the tokens.": "model.loss_reduction=mean",
        "Tasks are asked as lm-eval asks them by default, and scored.": """eval.harness.gen_kwargs
            eval.harness.system_instruction eval.harness.fewshot_as_multiturn=false
            eval.harness.predict_only=false eval.harness.random_seed=0
            eval.harness.*_random_seed=1234""",
        "init_from starts the optimizer afresh.": "checkpoint.continue_training_from_init=false",
    },
)
_TOKENIZERS = {"bytes": "bytes", "tiktoken": "tiktoken", "sp": "sentencepiece"}


def translate(recipe: dict[Any, Any], request: Request) -> Translation:
    theirs = leaves(recipe, whole=["data.sources"])
    is_of_blt = lingua_blt.is_recipe(theirs)
    if is_of_blt:
        t = Translation(
            "a recipe of BLT's trainer", TABLE, lingua_blt.in_linguas_words(theirs), request
        )
    else:
        t = Translation("a Lingua recipe", TABLE, theirs, request)
    if _needs_another_model(t, is_of_blt):
        return t
    _data(t)
    _model(t)
    if is_of_blt:
        lingua_blt.translate_entropy_model(t)
    lingua_mixers.translate(t)
    _schedule(t)
    t.copy("distributed.fsdp_type", "distributed.fsdp_type", "no_shard")
    if t.ours["distributed.fsdp_type"] == "no_shard":
        t.ours.pop("distributed.dp_replicate", None)
        t.skip("no_shard copies the model to every rank.", "distributed.dp_replicate")
    precisions = {"bf16": "bf16", "fp16": "bf16", "fp32": "fp32"}
    t.choose("distributed.model_dtype", "distributed.model_dtype", precisions)
    t.choose("distributed.float8", "distributed.float8_recipe", {"rowwise": "rowwise"})
    if not t.ours.get("dump_dir"):  # Lingua's empty default
        t.ours.pop("dump_dir", None)
    if not any(key.startswith("eval.") for key in theirs):
        t.put("eval.enabled", False)
    elif theirs.get("eval.validation", "") is None:
        t.put("eval.validation", None)
    return t


def _needs_another_model(t: Translation, is_of_blt: bool) -> bool:
    if "model.dimensions" in t:
        t.skip("It is not read, since the model is not converted.", *t.known)
        reason = "It describes an AU-Net, which we lack. +experiment=blt_1b also reads bytes."
        t.lack("AU-Net", reason, "model.dimensions")
        return True
    if is_of_blt and not t.is_on("train_entropy_model"):
        lingua_blt.refuse_a_blt(t)
        return True
    return False


def _schedule(t: Translation) -> None:
    schedules = {name: name for name in ("cosine", "linear", "constant", "inv_sqrt")}
    name = t.choose("optim.scheduler", "optim.scheduler", schedules | {"wsd": "lingua_wsd"})
    if name == "constant":
        t.put("optim.warmup", 0, "optim.scheduler")
        t.skip("Lingua's constant schedule has no warm-up.", "optim.warmup")
    for key, users in (SCHEDULES_OF_KEY | {"decay_fraction": ("lingua_wsd",)}).items():
        if (name or "cosine") in users:
            t.copy(f"optim.{key}", f"optim.{key}")
        else:
            t.skip("It shapes another schedule than the recipe's.", f"optim.{key}")


def _data(t: Translation) -> None:
    if isinstance(mix := t.theirs.get("data.sources"), dict):
        t.put("data.sources", {str(name): as_number(mix[name]) for name in mix}, "data.sources")
    else:
        t.need("data.sources", "The recipe has no mapping of sources to weights.", "data.sources")
    t.choose("data.tokenizer.name", "data.tokenizer.name", _TOKENIZERS)
    if t.ours.get("data.tokenizer.name", "bytes") == "bytes":
        t.ours.pop("data.tokenizer.path", None)
        t.skip("The bytes tokenizer has no file.", "data.tokenizer.path")
    if "data.global_batch_size" in t.overrides:
        t.skip("Accumulation follows from data.global_batch_size.", "grad_acc_steps")
        return
    rows = t.count("data.batch_size", 2) * t.count("grad_acc_steps")
    t.put("data.batch_size", rows, "data.batch_size", "grad_acc_steps")
    t.notes.append(
        f"As in Lingua, an update has {rows} rows for each data rank. Give data.global_batch_size "
        "to train the same run on any number of GPUs."
    )


def _model(t: Translation) -> None:
    if t.number("model.vocab_size", -1) > 0:  # Lingua's -1 stands for the tokenizer's size
        t.copy("model.vocab_size", "model.vocab_size")
    if "model.head_dim" in t and "model.n_heads" not in t:
        heads = t.size("model.dim", 512) // t.size("model.head_dim")
        t.put("model.n_heads", heads, "model.head_dim")
