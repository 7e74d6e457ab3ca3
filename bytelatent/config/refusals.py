"""The one table of combinations that do not work, each with its remedy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.errors import UserError
from bytelatent.data.config import ExamplesConfig
from bytelatent.parallel.layout import Layout

if TYPE_CHECKING:
    from bytelatent.config.schema import RunConfig


class Rule(NamedTuple):
    applies: Callable[["RunConfig"], bool]
    message: str


REFUSED = (
    Rule(
        lambda c: any(isinstance(each, dict) and "name" not in each for each in c.callbacks),
        "An entry of callbacks has no name. Write it as {name: NAME, ...}.",
    ),
    Rule(
        lambda c: (
            (c.distributed.offload_optimizer or c.optim.moments_dtype != "fp32")
            and not all(map(OPTIMIZERS.is_built_in, c.optim.optimizer_names))
        ),
        "A registered optimizer keeps its own state. Set distributed.offload_optimizer=false and "
        "optim.moments_dtype=fp32.",
    ),
    Rule(
        lambda c: (
            c.objective.reads == "text"
            and (c.epochs is not None or bool(c.data.changed_keys(ExamplesConfig.model_fields)))
        ),
        "epochs, and the keys of data that are for post-training, do nothing with "
        "objective=next_token. Choose another objective, such as sft.",
    ),
    Rule(
        lambda c: (
            c.objective.reads != "text"
            and bool(c.data.changed_keys({"sources_after", "n_views", "text_field", "text_unit"}))
        ),
        "data.sources_after, n_views, text_field and text_unit are for objective=next_token.",
    ),
    Rule(
        lambda c: c.data.split is not None and not c.data.split[0],
        "data.split leaves nothing for training. Raise its first share.",
    ),
    Rule(
        lambda c: c.objective.reads != "text" and bool(c.tokens or c.flops),
        "tokens and flops are for objective=next_token. Give epochs or steps instead.",
    ),
    Rule(
        lambda c: c.optim.schedule_start >= c.steps and not (c.epochs or c.tokens),
        "optim.schedule_start must lie before the last step. Raise steps.",
    ),
    Rule(
        lambda c: bool(c.branch_from) and c.launcher.name == "azureml",
        "A branch links its parent's checkpoint, so it needs launcher=local or launcher=slurm.",
    ),
    Rule(
        lambda c: c.data.adds_tokens and c.model.network.reads_bytes,
        "A model that reads bytes can have no added tokens. Empty both lists of them.",
    ),
    Rule(
        lambda c: c.data.adds_tokens and bool(c.lora.rank or c.objective.may_have_reference),
        "LoRA's base and a reference model lack the rows of added tokens. Add the tokens in a run "
        "of their own, and start from that.",
    ),
    Rule(
        lambda c: bool(c.optim.average.decay and c.lora.rank),
        "The mean of LoRA's factors is not the mean of the weights. Set optim.average.decay=null.",
    ),
    Rule(
        lambda c: bool(c.model.mtp.depth) and c.objective.reads not in ("text", "demonstrations"),
        "Multi-token prediction trains on text or on demonstrations. Set model.mtp.depth=0.",
    ),
    Rule(
        lambda c: bool(c.model.mtp.depth and c.lora.rank),
        "LoRA does not train multi-token prediction. Set model.mtp.depth=0.",
    ),
    Rule(
        lambda c: (
            bool(c.model.blt)
            and c.objective.name == "distill"
            and c.objective.trains_on_own_samples
        ),
        "A BLT is not trained on its own samples. Set objective.on_policy=0.",
    ),
    Rule(
        lambda c: c.objective.trains_on_own_samples and c.data.packing,
        "Rollouts are not packed. Set data.packing=false.",
    ),
    Rule(
        lambda c: (
            getattr(c.objective, "share_prompts", False)
            and bool(c.model.recurrent_mixers or c.model.moe or c.model.attn_impl == "xformers")
        ),
        "Recurrent mixers, experts and xformers need a row for each completion. "
        "Set objective.share_prompts=false.",
    ),
    Rule(
        lambda c: (c.objective.reads == "canvases") != (c.model.diffusion is not None),
        "A model with model.diffusion trains by objective=block_diffusion, and no other does.",
    ),
    Rule(
        lambda c: bool(c.model.diffusion and c.model.diffusion.canvas_length >= c.data.seq_len),
        "A row must hold a prompt and at least one canvas. Lower model.diffusion.canvas_length "
        "below data.seq_len, or raise that.",
    ),
    Rule(
        lambda c: c.objective.reads == "canvases" and c.data.packing,
        "Block diffusion has one example in each row. Set data.packing=false.",
    ),
    Rule(
        lambda c: (
            bool(c.model.diffusion and not c.model.diffusion.self_conditioning)
            and c.objective.reads == "canvases"
            and "self_conditioning_rate" in c.objective.changed_keys()
        ),
        "objective.self_conditioning_rate needs model.diffusion.self_conditioning=true.",
    ),
    Rule(
        lambda c: bool(c.model.blt) and c.objective.reads not in ("text", "demonstrations"),
        "A BLT trains by objective=next_token or sft.",
    ),
    Rule(
        lambda c: (
            bool(c.model.blt or c.data.text_unit == "bytes") and c.data.tokenizer.name != "bytes"
        ),
        "A BLT, and data.text_unit=bytes, need data.tokenizer.name=bytes.",
    ),
    Rule(
        lambda c: not c.model.blt and bool(c.patching.changed_keys()),
        "The keys of patching are for a BLT. Add model=blt_1b, say.",
    ),
    Rule(
        lambda c: bool(
            c.patching.entropy_model
            and c.model.blt
            and (c.init_from or not c.model.blt.patcher.needs_entropies)
        ),
        "patching.entropy_model is unused by the rules space and static, and with init_from, "
        "which brings its own. Set it to null.",
    ),
    Rule(
        lambda c: bool(c.model.blt and c.lora.saves_only_adapters and not c.init_from),
        "Adapters alone would leave a new BLT's patcher unsaved. Set init_from, or "
        "lora.save_base=true.",
    ),
    Rule(
        lambda c: bool(c.model.blt and c.lora.local_layers),
        "LU-LoRA is not for a BLT. Set lora.local_layers=0.",
    ),
    Rule(
        lambda c: "muon" in c.optim.optimizer_names and c.lora.rank is not None,
        "Muon trains whole matrices, which LoRA freezes. Set optim.name=adamw.",
    ),
    Rule(
        lambda c: bool(c.model.mup_base_dim and c.model.init_base_std),
        "muP needs initial weights that follow the width. Set model.init_base_std=null.",
    ),
    Rule(
        lambda c: c.objective.reads != "text" and c.data.ramp_up is not None,
        "data.ramp_up is for objective=next_token.",
    ),
    Rule(
        lambda c: (
            c.distributed.async_tp and not c.distributed.compile and c.distributed.tp_size > 1
        ),
        "distributed.async_tp is a pass of the compiler. Set distributed.compile=true.",
    ),
    Rule(
        lambda c: c.model.heads not in (c.objective.heads, "both"),
        "The objective needs another head. Leave model.heads unset.",
    ),
    Rule(
        lambda c: (
            c.model.heads == "value"
            and c.eval.enabled
            and bool(c.eval.harness.tasks or c.eval.prompts)
        ),
        "A reward model has no logits. Empty eval.harness.tasks and eval.prompts.",
    ),
    Rule(
        lambda c: c.lora.local_layers >= c.model.n_layers,
        "lora.local_layers must leave at least one block to backpropagation.",
    ),
    Rule(
        lambda c: bool(c.model.routing.bias_rate) and not c.lora.is_trained("router"),
        "LoRA freezes the routers. Set model.routing.bias_rate=0, or lora.trained=[router].",
    ),
    Rule(
        lambda c: c.model.routing.frozen and "router" in c.lora.trained,
        "model.routing.frozen and lora.trained=[router] contradict each other. Keep one.",
    ),
    Rule(
        lambda c: (
            c.model.routing.differs_from_inference
            and c.objective.reads in ("pairs", "outcomes", "prompts")
        ),
        "Preferences and RL compare scores, which capacity, router noise and forced balance "
        "would bias. Turn those off in model.routing.",
    ),
    Rule(
        lambda c: c.launcher.name == "azureml" and c.launcher.max_restarts > 0,
        "launcher.max_restarts is for launcher=local and launcher=slurm. Set it to 0.",
    ),
    Rule(
        lambda c: c.launcher.name == "local" and c.launcher.nodes > 1,
        "The local launcher has one node. For more, use launcher=slurm or launcher=azureml.",
    ),
    Rule(
        lambda c: bool(c.distributed.layers_per_stage and c.distributed.stage_layers),
        "Both cut the pipeline: set distributed.layers_per_stage or distributed.stage_layers "
        "to null.",
    ),
    Rule(
        lambda c: max(c.distributed.recompute_layers or [0]) >= c.model.n_layers,
        "distributed.recompute_layers counts from 0, and must stay below model.n_layers.",
    ),
    Rule(
        lambda c: (
            c.distributed.full_activation_checkpointing and bool(c.distributed.recompute_operations)
        ),
        "distributed.recompute_operations is selective. "
        "Set distributed.full_activation_checkpointing=false.",
    ),
    Rule(
        lambda c: c.distributed.fsdp_type == "no_shard" and c.distributed.dp_replicate > 1,
        "no_shard copies the model to every rank. For distributed.dp_replicate, use full_shard.",
    ),
    Rule(
        lambda c: (
            c.distributed.full_activation_checkpointing
            and c.distributed.selective_activation_checkpointing
        ),
        "Turn on one of distributed.full_activation_checkpointing and "
        "distributed.selective_activation_checkpointing, not both.",
    ),
    Rule(
        lambda c: c.model.attn_impl == "flex_attention" and bool(c.model.attention_dropout),
        "FlexAttention has no dropout. Set model.attention_dropout=0 or model.attn_impl=auto.",
    ),
    Rule(
        lambda c: c.model.attn_impl == "xformers" and not c.model.has_plain_scores,
        "xformers has no ALiBi, soft-capping or sinks here. Set model.attn_impl=auto.",
    ),
    Rule(
        lambda c: c.model.attn_impl == "xformers" and c.objective.reads in ("pairs", "canvases"),
        "xformers has no mask for preference pairs or for a canvas. Set model.attn_impl=auto.",
    ),
    Rule(
        lambda c: (
            c.model.positions == "learned"
            and c.data.seq_len > (c.model.max_seqlen or c.data.seq_len)
        ),
        "Learned positions end at model.max_seqlen. Lower data.seq_len to it.",
    ),
)


def check_fits_layout(config: "RunConfig", layout: Layout) -> None:
    """The refusals that depend on the number of ranks."""
    if config.data.seq_len % (pieces := layout.pieces):
        raise UserError(
            f"Tensor and context parallelism cut each row into {pieces} equal pieces here, "
            f"which data.seq_len={config.data.seq_len} does not allow."
        )
    network, diffusion = config.model.network, config.model.diffusion
    if not network.has_pipeline_and_context_axes and layout.pipeline * layout.context > 1:
        raise UserError(f"{network.title} has neither pipeline nor context parallelism.")
    if diffusion and diffusion.canvas_length % pieces:
        raise UserError(
            f"distributed.tp_size={pieces} does not divide "
            f"model.diffusion.canvas_length={diffusion.canvas_length}."
        )
    if config.lora.quantize:
        model, blocks = config.model, config.lora.block_size * layout.tensor
        uncut = [model.dim, *([model.mla.kv_rank, model.mla.query_rank or 0] if model.mla else [])]
        widths = [width * layout.tensor for width in uncut]
        widths += [model.n_heads * model.of_layer(n).value_width for n in model.attention_layers]
        widths += [options.inner_width for options in model.mixer_options.values()]
        widths += model.hidden_widths
        if any(width % blocks for width in widths):
            raise UserError(
                f"lora.block_size={config.lora.block_size} must divide the inputs of every matrix "
                "on each tensor rank. Lower it."
            )
    if config.lora.local_layers and layout.tensor > 1:
        raise UserError("LU-LoRA's rule needs whole matrices, so it has no tensor parallelism.")
    if layout.ring > 1 and config.model.attn_impl == "xformers":
        raise UserError("Ring attention does not run on xformers. Set model.attn_impl=auto.")
