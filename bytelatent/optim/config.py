"""The `optim` group."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from bytelatent.core.schema import Precision, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class SpikesConfig(Section):
    factor: Annotated[float, Field(gt=1)] | None = None
    """A gradient norm is a spike if it is not finite, or above this times the recent median."""
    max_skips: PositiveInt = 5
    """Spikes skipped in a row. One more ends the run, or if it is finite, sets a new level."""
    max_rollbacks: NonNegativeInt = 0
    """So many times, go back to the last checkpoint instead, and pass over the data since."""


class MuonConfig(Section):
    lr_ratio: PositiveFloat = 1.0
    """Multiplies optim.lr for its matrices. At 1, an update is about as large as AdamW's."""
    momentum: Beta = 0.95
    """Decay of the gradient's running mean, which is used as Nesterov's."""
    iterations: PositiveInt = 5
    """Of Newton and Schulz's, which orthogonalise an update."""
    coefficients: Literal["jordan", "polar_express"] = "jordan"
    """Of those iterations: the same in each, or Polar Express's, which are the best for each."""
    neuron_beta: Beta | None = None
    """NorMuon: decay of each neuron's mean squared update, by whose root its update is divided."""
    cautious_decay: bool = False
    """Decay only the weights that the update moves toward zero anyway."""
    decay_schedule: Literal["constant", "cosine"] = "constant"
    """Of its weight decay. cosine falls to 0 over the run."""
    momentum_start: Beta | None = None
    """The momentum rises from this over momentum_warmup updates."""
    momentum_warmup: PositiveInt = 400
    """Those updates."""
    momentum_end: Beta | None = None
    """The momentum falls to this as the rate decays."""

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.momentum_start is None and self.changed_keys({"momentum_warmup"}):
            raise ValueError("optim.muon.momentum_warmup needs optim.muon.momentum_start.")
        return self


class DecayScheduleConfig(Section):
    shape: Literal["linear", "cosine"] = "linear"
    """How the weight decay moves from start to end, over all rows of the run, as in Megatron."""
    start: NonNegativeFloat = 1.0
    """Multiplies every weight decay in the first update."""
    end: NonNegativeFloat = 1.0
    """The same at the run's end."""


class AverageConfig(Section):
    decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Keeps a running average of the weights, over about 1 / (1 - decay) steps. 1 takes all."""


class RoleConfig(Section):
    lr_ratio: NonNegativeFloat = 1.0
    """Multiplies the rate."""
    weight_decay: NonNegativeFloat | None = None
    """Unset, as optim.weight_decay and optim.decay_vectors say."""
    beta2: Beta | None = None
    """In place of optim.beta2, for adamw and sparse_adagrad."""
    epsilon: PositiveFloat | None = None
    """In place of optim.epsilon, for the same two."""
    optimizer: str | None = None
    """In place of optim.name, such as sparse_adagrad for the embeddings."""


class RolesConfig(Section):
    embedding: RoleConfig = RoleConfig()
    """Tables whose rows are looked up, a tied head among them."""
    hidden: RoleConfig = RoleConfig()
    """The blocks' matrices."""
    readout: RoleConfig = RoleConfig()
    """An untied head, and routers."""
    vector: RoleConfig = RoleConfig()
    """Gains, biases and learned scalars."""
    other: RoleConfig = RoleConfig()
    """The rest, such as small gates and a convolution's filters."""


class GroupConfig(Section):
    match: Annotated[str, Field(min_length=1)]
    """A pattern for the whole names of parameters, in which * stands for any text."""
    lr_ratio: NonNegativeFloat = 1.0
    """Multiplies the rate, and with it the weight decay of a step."""
    weight_decay: NonNegativeFloat | None = None
    """Unset, as optim.roles, optim.weight_decay and optim.decay_vectors say."""
    frozen: bool = False
    """These parameters get neither gradients nor an optimizer's state."""
    optimizer: str | None = None
    """Takes the place of optim.name."""
    options: dict[str, Any] = {}
    """Further settings of the optimizer for this group."""

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.frozen and (idle := set(self.changed_keys()) - {"match", "frozen"}):
            raise ValueError(
                f"optim.groups: {min(idle)} does nothing for {self.match}, which is frozen."
            )
        if taken := self.options.keys() & {"lr", "weight_decay", "params"}:
            raise ValueError(
                f"optim.groups: {min(taken)} is not an option. Use lr_ratio or weight_decay."
            )
        return self


class _AdamWOptions(Section):
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    epsilon: PositiveFloat = 1e-8


class _SparseAdagradOptions(Section):
    beta2: Beta = 0.95
    epsilon: PositiveFloat = 1e-8


class _MuonOptions(Section):
    momentum: Beta = 0.95


# What a group's options may be, for the built-in optimizers.
_GROUP_OPTIONS: dict[str, type[Section]] = {
    "adamw": _AdamWOptions,
    "muon": _MuonOptions,
    "sparse_adagrad": _SparseAdagradOptions,
}


# A key that shapes only some schedules -> those.
SCHEDULES_OF_KEY = {
    "cycle_length": ("cosine", "lingua_wsd"),
    "cosine_theta": ("cosine",),
    "exp_factor": ("inv_sqrt",),
}


class OptimConfig(Section):
    free_on_resume = ("average",)

    name: Annotated[str, Field(min_length=1)] = "adamw"
    """adamw; muon, which leaves all but the blocks' matrices to AdamW; or a registered name."""
    options: dict[str, Any] = {}
    """Keyword arguments of a registered optimizer."""
    groups: list[GroupConfig] = []
    """Each has match, and any of lr_ratio, weight_decay, frozen, optimizer and options."""
    lr: NonNegativeFloat = 3e-4
    """Peak learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to every parameter, embeddings too, unless its role or its group has another."""
    decay_vectors: bool = True
    """false spares norms and biases the weight decay, as Megatron does."""
    beta1: Beta = 0.9
    """Decay of the gradient's running mean."""
    beta2: Beta = 0.95
    """Decay of the squared gradient's running mean."""
    epsilon: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    moments_dtype: Precision = "fp32"
    """In which both moments are stored. bf16 halves their memory, and rounds them."""
    clip: PositiveFloat | None = 1.0
    """Largest norm of an update's whole gradient. null turns clipping off."""
    scheduler: Literal["cosine", "linear", "constant", "wsd", "inv_sqrt", "lingua_wsd"] = "cosine"
    """The rate after the warm-up. wsd holds the peak, then decays linearly."""
    warmup: NonNegativeInt = 2000
    """Updates over which the rate rises from 0."""
    lr_min_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The rate at which a decay ends, as a share of the peak."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Share of all steps over which wsd and lingua_wsd decay."""
    decay_steps: PositiveInt | None = None
    """The step at which the rate reaches its floor, where it then stays. Unset, the last."""
    cycle_length: PositiveFloat = 1.0
    """cosine, lingua_wsd: a cycle's share of all steps. After each, the rate starts again."""
    cosine_theta: PositiveFloat = 1.0
    """cosine: the progress is raised to this power, so above 1 the rate stays high for longer."""
    exp_factor: PositiveFloat = 0.5
    """inv_sqrt: the rate falls as (warmup / step) to this power."""
    schedule_start: NonNegativeInt = 0
    """The step from which the warm-up and the decay count, such as that of a branch."""
    weight_decay_schedule: DecayScheduleConfig | None = None
    """Unset, the weight decay is constant."""
    average: AverageConfig = AverageConfig()
    roles: RolesConfig = RolesConfig()
    muon: MuonConfig = MuonConfig()
    spikes: SpikesConfig = SpikesConfig()

    @property
    def optimizer_names(self) -> list[str]:
        """All that may get parameters. AdamW takes those that another one leaves."""
        of_groups = [group.optimizer for group in self.groups if group.optimizer]
        return list(
            dict.fromkeys(["adamw", self.name, *self.optimizers_by_role.values(), *of_groups])
        )

    @property
    def optimizers_by_role(self) -> dict[str, str]:
        """For the roles that name their own."""
        return {kind: role.optimizer for kind, role in self.roles if role.optimizer}

    def beta2_of(self, role: str) -> float:
        own = getattr(self.roles, role).beta2
        return self.beta2 if own is None else own

    def epsilon_of(self, role: str) -> float:
        return getattr(self.roles, role).epsilon or self.epsilon

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and self.name in _GROUP_OPTIONS:
            raise ValueError(
                f"optim.options is for a registered optimizer. {self.name} has keys of its own, "
                "such as optim.beta1 or optim.muon.momentum."
            )
        for group in self.groups:
            if group.options and self.optimizers_by_role and not group.optimizer:
                raise ValueError(
                    f"optim.groups: {group.match} has options, and optim.roles chooses optimizers. "
                    "Have the group name its optimizer too."
                )
            name = group.optimizer or self.name
            if name not in _GROUP_OPTIONS:
                continue
            try:
                _GROUP_OPTIONS[name].model_validate(group.options, strict=True)
            except ValidationError as error:
                problem, taken = error.errors()[0], ", ".join(_GROUP_OPTIONS[name].model_fields)
                raise ValueError(
                    f"optim.groups: the option {problem['loc'][0]} for {group.match}: "
                    f"{problem['msg']}. {name} takes {taken}."
                ) from None
        return self

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        of_hidden = [self.roles.hidden.optimizer or self.name, *(g.optimizer for g in self.groups)]
        if "muon" not in of_hidden and self.muon != MuonConfig():
            raise ValueError(
                "The keys of optim.muon need optim.name=muon. To drop those of an experiment, "
                "choose another option of the group, such as optim=wsd."
            )
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        name = self.scheduler
        if name in ("constant", "inv_sqrt") and self.decay_steps:
            rate = "A constant rate" if name == "constant" else name
            raise ValueError(f"{rate} has no use for optim.decay_steps. Set it to null.")
        for key in self.changed_keys(SCHEDULES_OF_KEY):
            if name not in SCHEDULES_OF_KEY[key]:
                default = type(self).model_fields[key].default
                raise ValueError(f"optim.{key} does nothing under {name}. Set it to {default}.")
        if name == "inv_sqrt" and not self.warmup:
            raise ValueError("inv_sqrt falls from the warm-up's end. Set optim.warmup above 0.")
        if name == "lingua_wsd" and not self.lr_min_ratio:
            raise ValueError(
                "lingua_wsd decays as an inverse, which never reaches 0. "
                "Raise optim.lr_min_ratio, or use wsd."
            )
        if self.decay_steps and self.decay_steps <= self.schedule_start:
            raise ValueError("optim.decay_steps must lie after optim.schedule_start. Raise it.")
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for kind, role in self.roles:
            if role.optimizer == "muon" and kind != "hidden":
                raise ValueError(
                    f"Muon is for the role hidden. Unset optim.roles.{kind}.optimizer."
                )
            name = role.optimizer or (self.name if kind == "hidden" else "adamw")
            idle = role.changed_keys({"beta2", "epsilon"})
            if idle and name not in ("adamw", "sparse_adagrad"):
                raise ValueError(
                    f"optim.roles.{kind}.{idle[0]} does nothing under {name}. Unset it."
                )
        return self
