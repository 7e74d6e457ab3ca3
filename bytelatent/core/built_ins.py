"""The registries, and the modules in which the library registers its own names."""

from collections.abc import Callable

from bytelatent.core.registry import Registered, Registry

OPTIMIZERS = Registry(
    "optimizer",
    {
        "adamw": "bytelatent.optim.adamw",
        "muon": "bytelatent.optim.muon",
        "sparse_adagrad": "bytelatent.optim.sparse_adagrad",
    },
)
OBJECTIVES = Registry(
    "objective",
    {
        "next_token": "bytelatent.objectives.next_token",
        "sft": "bytelatent.objectives.next_token",
        "distill": "bytelatent.objectives.distillation",
        "block_diffusion": "bytelatent.objectives.block_diffusion",
        "dpo": "bytelatent.objectives.preference",
        "simpo": "bytelatent.objectives.preference",
        "online_dpo": "bytelatent.objectives.preference",
        "orm": "bytelatent.objectives.preference",
        "prm": "bytelatent.objectives.process_reward",
        "grpo": "bytelatent.objectives.policy_gradient",
        "ppo": "bytelatent.objectives.policy_gradient",
    },
)
CALLBACKS = Registry("callback", {})
REWARDS = Registry("reward", {})
ENVIRONMENTS = Registry("environment", {})
# The first release left every name of a part free, so a user's may be that of a built-in one.
PARTS = Registry(
    "part",
    {
        "attention": "bytelatent.models.attention",
        "gated_deltanet": "bytelatent.models.mixers.gated_deltanet",
        "mamba2": "bytelatent.models.mixers.mamba2",
        "min_gru": "bytelatent.models.mixers.linear_rnns",
        "min_lstm": "bytelatent.models.mixers.linear_rnns",
        "hawk": "bytelatent.models.mixers.linear_rnns",
    },
    may_shadow=True,
)
# Each is a function that returns a `Family`. The built-in ones are tables in pretrained/hf/.
OWN_FAMILIES = Registry("family", {})

# The rest are for the library alone. Through them, the core reaches a feature without naming it.
NETWORKS = Registry(
    "network",
    {
        "decoder": "bytelatent.models.decoder",
        "blt": "bytelatent.models.blt.model",
        "denoiser": "bytelatent.models.diffusion.denoiser",
    },
)
LAYERS = Registry(
    "layer",
    {
        "latent_attention": "bytelatent.models.latent_attention",
        "experts": "bytelatent.models.moe.experts",
        "sequential_mtp": "bytelatent.models.mtp.modules",
        "parallel_mtp": "bytelatent.models.mtp.modules",
    },
)
# Each is a function that yields its rows' tokens, step by step.
DECODINGS = Registry(
    "decoding",
    {
        "token_by_token": "bytelatent.generation.decoding",
        "speculative": "bytelatent.generation.speculation",
        "denoising": "bytelatent.generation.denoising",
    },
)
# Each is an `Axis`. They split a model in this order, before FSDP shards what is left.
AXES = Registry(
    "axis",
    {
        "expert": "bytelatent.parallel.experts",
        "tensor": "bytelatent.parallel.tensor",
        "context": "bytelatent.parallel.context",
    },
)

# These four go by the names in `RunConfig.features`.
# Each resolver is a function from a `Preflight` to a more complete one, and needs no torch.
RESOLVERS = Registry(
    "resolver",
    {
        "pretraining": "bytelatent.run.resumed_sources",
        "posttrain": "bytelatent.run.posttrain.resolving",
        "distillation": "bytelatent.run.distillation.resolving",
        "lora": "bytelatent.run.lora.resolving",
        "blt": "bytelatent.run.blt.resolving",
    },
)
FEATURES = Registry(
    "feature",
    {
        "pretraining": "bytelatent.run.pretraining",
        "posttrain": "bytelatent.run.posttrain.building",
        "distillation": "bytelatent.run.distillation.building",
        "lora": "bytelatent.run.lora.building",
        "experts": "bytelatent.run.experts.building",
        "mtp": "bytelatent.run.mtp",
        "blt": "bytelatent.run.blt.building",
    },
)
ESTIMATES = Registry(
    "estimate",
    {
        "posttrain": "bytelatent.run.posttrain.estimates",
        "distillation": "bytelatent.run.distillation.estimates",
        "blt": "bytelatent.run.blt.estimates",
    },
)
STAND_INS = Registry(
    "stand-in",
    {
        "posttrain": "bytelatent.run.posttrain.stand_ins",
        "distillation": "bytelatent.run.distillation.stand_ins",
        "experts": "bytelatent.run.experts.stand_ins",
        "blt": "bytelatent.run.blt.stand_ins",
        "diffusion": "bytelatent.run.diffusion.stand_ins",
    },
)


def register_optimizer(name: str) -> Callable[[Registered], Registered]:
    """Decorates a subclass of `torch.optim.Optimizer`, which `optim.name` may then name.

    It is built as `cls(parameter_groups, lr=..., weight_decay=..., **optim.options)`.
    """
    return OPTIMIZERS.register(name)


def register_objective(name: str) -> Callable[[Registered], Registered]:
    """Decorates a subclass of `Objective`, which `objective.name` may then name.

    It is built as `cls(**objective.options)`, and is also given any of `model_config`, `tokenizer`
    and `seed` that its constructor names.
    """
    return OBJECTIVES.register(name)


def register_callback(name: str) -> Callable[[Registered], Registered]:
    """Decorates a subclass of `Callback`, which `callbacks` may then list."""
    return CALLBACKS.register(name)


def register_reward(name: str) -> Callable[[Registered], Registered]:
    """Decorates a function, plain or async, which `objective.reward.functions` may then list.

    It is called as `function(prompt, completion, record, **options)`, and is also given `turns` if
    it names that. It returns a number, or None to abstain.
    """
    return REWARDS.register(name)


def register_environment(name: str) -> Callable[[Registered], Registered]:
    """Decorates a subclass of `Environment`, which `objective.environment.name` may then name.

    It is built for each completion, as `cls(prompt, record, **objective.environment.options)`.
    """
    return ENVIRONMENTS.register(name)


def register_part(name: str) -> Callable[[Registered], Registered]:
    """Decorates a subclass of `Mixer`, `Attention` or `FeedForward`.

    `model.mixers`, `model.attention_part` or `model.feed_forward_part` may then name it.
    """
    return PARTS.register(name)


def register_family(model_type: str) -> Callable[[Registered], Registered]:
    """Decorates a function that returns a `Family`.

    Hugging Face folders with that `model_type` can then be read, and models exported as one.
    """
    return OWN_FAMILIES.register(model_type)
