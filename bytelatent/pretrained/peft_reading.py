"""Reads a PEFT adapter's tensors as changes to our parameters."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.adapters import Adapters, LowRank, Rows
from bytelatent.pretrained.base import Pretrained, Reader
from bytelatent.pretrained.hf.peft_settings import MERGE_WITH_PEFT, PeftSettings
from bytelatent.pretrained.hf.weights import Stack
from bytelatent.pretrained.peft import PREFIX, family_of, stacks_of, with_columns

_EMBEDDING, _OUTPUT = "embedding.weight", "output.weight"
# Where PEFT wraps a module, these come between the module's name and its tensors'.
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


def read_peft(settings: PeftSettings, path: Path, model: ModelConfig, base: Pretrained) -> Adapters:
    """`model` is the base's, with the adapter's heads.

    The result's may differ from it: an adapter can add tokens, and part a tied head from the
    embedding.
    """
    file = _AdapterFile(settings, path, model, base)
    untied = model.model_copy(update={"weight_tying": False}) if model.ties_head else model
    embedding, head = (file.module_of(name, untied) for name in (_EMBEDDING, _OUTPUT))
    if model.ties_head:
        file.spell_out_tying(embedding, head)
    untied = untied.model_copy(update={"vocab_size": file.vocabulary_size(embedding, head)})

    low_rank, replaced, rows = dict[str, LowRank](), dict[str, Tensor](), dict[str, Rows]()
    for stack in stacks_of(untied):
        replaced |= file.take_whole(stack)
        low_rank |= file.take_low_rank(stack)
        rows |= file.take_rows(stack)
    file.check_all_is_taken()
    if model.heads != base.model.heads and "score.weight" not in replaced:
        raise UserError(
            f"{path} has no score.weight, which task_type=SEQ_CLS calls for. "
            "Save the adapter with score among its modules_to_save."
        )

    adapters = Adapters(untied, base, low_rank, replaced, {}, rows)
    if not model.ties_head:
        return adapters
    if not adapters.changes_alike(_EMBEDDING, _OUTPUT):
        return replace(adapters, base=_with_own_head(base))
    for changes in (low_rank, replaced, rows):
        changes.pop(_OUTPUT, None)
    return replace(adapters, model=untied.model_copy(update={"weight_tying": True}))


class _AdapterFile:
    """Its tensors by transformers' names. Each is taken once, so that none is passed over."""

    def __init__(
        self, settings: PeftSettings, path: Path, model: ModelConfig, base: Pretrained
    ) -> None:
        self.settings, self.path, self.base = settings, path, base
        prefix = family_of(model).prefix
        self.tensors: dict[str, Tensor] = {}
        self.own_names: dict[str, str] = {}
        """The modules as adapter_config.json knows them."""
        for name, tensor in load_file(path).items():
            own = _WRAPPERS.sub("", name.removeprefix(PREFIX))
            # An adapter that was made on the model without its head lacks the prefix.
            whole = own if own.startswith((prefix, "lm_head.", "score.")) else prefix + own
            self.tensors[whole] = tensor
            self.own_names[whole.partition(".lora_")[0]] = own.partition(".lora_")[0]
        self.tied_tokens: dict[str, list[int] | None] = {}
        """For a head that follows the embedding's trained rows."""

    @staticmethod
    def module_of(weight: str, model: ModelConfig) -> str:
        """Empty if the model has no such weight."""
        names = (stack.name for stack in stacks_of(model) if weight in stack.parts)
        return next(names, "").removesuffix(".weight")

    def spell_out_tying(self, embedding: str, head: str) -> None:
        """Gives each of the two what it gets in PEFT from being one tensor with the other."""
        settings, tensors = self.settings, self.tensors
        shared = []
        for module in (embedding, head):
            is_shared = settings.ensure_weight_tying or not settings.trains_a_copy_of(module)
            name = f"{module}.weight" if is_shared else f"{module}.original_module.weight"
            shared += [tensors[name]] if name in tensors else []
        if len(shared) == 2 and not torch.equal(*shared):
            raise UserError(
                f"{self.path} has an embedding and a head that differ, and {self.base.origin} "
                "ties them. Name a base with tie_word_embeddings=false."
            )
        for module in (embedding, head) if shared else ():
            tensors.setdefault(f"{module}.weight", shared[0])
        rows = tensors.get(f"{embedding}.trainable_tokens_delta")
        tokens = settings.trained_tokens_of(embedding)
        if rows is not None and settings.trained_tokens_of(head) in (None, tokens):
            tensors.setdefault(f"{head}.trainable_tokens_delta", rows)
            self.tied_tokens[head] = tokens

    def vocabulary_size(self, *modules: str) -> int | None:
        """Once tokens were added, the adapter must hold the whole of each of these modules."""
        names = [f"{module}.weight" for module in modules if module]
        sizes = {len(self.tensors[name]) for name in names if name in self.tensors}
        size = next(iter(sizes - {self.base.model.vocab_size}), None)
        if size is None:
            return self.base.model.vocab_size
        if lacking := [name for name in names if name not in self.tensors]:
            raise UserError(
                f"{self.path} has {size} tokens where {self.base.origin} has "
                f"{self.base.model.vocab_size}, and lacks the {lacking[0]} of that size. "
                "Save the resized base model, and name it in base_model_name_or_path."
            )
        return size

    def take_whole(self, stack: Stack) -> dict[str, Tensor]:
        module, _, kind = stack.name.rpartition(".")
        self.tensors.pop(f"{module}.original_module.{kind}", None)  # Its copy is what runs.
        if (tensor := self.tensors.pop(stack.name, None)) is None:
            return {}
        if stack.name == "score.weight" and len(tensor) != 1:
            raise UserError(
                f"{self.path} is a classifier with {len(tensor)} labels. "
                "Only a reward model, with one label, is supported."
            )
        self._check_shape(stack.name, tensor, stack.shape)
        return _unstacked(stack, tensor)

    def take_low_rank(self, stack: Stack) -> dict[str, LowRank]:
        module = stack.name.removesuffix(".weight")
        is_embedding = f"{module}.lora_embedding_A" in self.tensors
        form = "{}.lora_embedding_{}" if is_embedding else "{}.lora_{}.weight"
        names = [form.format(module, letter) for letter in "AB"]
        if not any(name in self.tensors for name in names):
            return {}
        if lacking := [n for n in names if n not in self.tensors or not self.tensors[n].numel()]:
            raise UserError(
                f"{self.path} has only a part of an adapter: {lacking[0]} is missing or empty. "
                "Save it again, with any shards gathered."
            )
        a, b = (self.tensors.pop(name).float() for name in names)
        own_name = self.own_names[module]
        self._check_settings(own_name, len(a))
        if is_embedding:  # which is stored with a row for each input
            a, b = b.T, a.T
        second = with_columns(stack, len(a))
        self._check_shape(names[is_embedding], a, [len(a), next(iter(stack.parts.values()))[-1]])
        self._check_shape(names[not is_embedding], b, second.shape)
        scale = self.settings.scale_of(own_name)
        return {name: LowRank(a, part, scale) for name, part in _unstacked(second, b).items()}

    def take_rows(self, stack: Stack) -> dict[str, Rows]:
        module = stack.name.removesuffix(".weight")
        name = f"{module}.trainable_tokens_delta"  # In spite of that name, they replace the rows.
        if (values := self.tensors.pop(name, None)) is None:
            return {}
        tokens = self.tied_tokens.get(module) or self.settings.trained_tokens_of(module) or []
        if len(tokens) != len(values):
            raise UserError(
                f"{self.path} has {len(values)} trained token(s) in {module}, and its "
                f"trainable_token_indices lists {len(tokens)}. "
                "Check that the files belong together."
            )
        if max(tokens, default=0) >= stack.shape[0]:
            raise UserError(
                f"{self.path} trains the token {max(tokens)}, and {self.base.origin} has only "
                f"{stack.shape[0]}. Save the adapter with save_embedding_layers=True."
            )
        self._check_shape(name, values, [len(tokens), stack.shape[-1]])
        return dict.fromkeys(stack.parts, Rows(torch.tensor(tokens), values.float()))

    def check_all_is_taken(self) -> None:
        if not self.tensors:
            return
        name = min(self.tensors)
        layer = re.search(r"\.(\d+)\.", name)
        if layer and int(layer[1]) >= self.base.model.deepest:
            raise UserError(
                f"{self.path} has {name}, and {self.base.origin} has no such layer. "
                "Check its base model."
            )
        if routed := [name for name in self.tensors if re.search(r"\.(experts|gate)\.", name)]:
            raise UserError(
                f"{self.path} adapts experts or their router ({min(routed)}), which is not "
                f"supported. {MERGE_WITH_PEFT}"
            )
        raise UserError(
            f"{self.path} has {name}, for which a {self.base.model.family} model has no place. "
            f"If {self.base.origin} is its base, that part is not supported. {MERGE_WITH_PEFT}"
        )

    def _check_settings(self, module: str, rank: int) -> None:
        """PEFT would leave the adapter out, or fail."""
        is_tied = module == "lm_head" and self.settings.ensure_weight_tying
        if not (is_tied or self.settings.targets(module)):
            keys = "target_modules, exclude_modules and layers_to_transform leave it out"
        elif rank != self.settings.rank_of(module):
            keys = f"r and rank_pattern give it {self.settings.rank_of(module)}"
        else:
            return
        raise UserError(
            f"{self.path} has an adapter of rank {rank} on {module}, but its settings {keys}. "
            "Check that the files belong together."
        )

    def _check_shape(self, name: str, tensor: Tensor, shape: list[int]) -> None:
        if list(tensor.shape) != shape:
            raise UserError(
                f"{self.path} has {name}, which does not fit {self.base.origin}: it gives the "
                f"shape {list(tensor.shape)} for {shape}. Check its base model."
            )


def _unstacked(stack: Stack, tensor: Tensor) -> dict[str, Tensor]:
    return {
        name: stack.read(tensor, name, tuple(slice(0, size) for size in shape))
        for name, shape in stack.parts.items()
    }


def _with_own_head(tied: Pretrained) -> Pretrained:
    """The same model, with a copy of its embedding as its head."""

    def read_both(read: Reader, tensors: Mapping[str, Tensor]) -> None:
        read({name: tensor for name, tensor in tensors.items() if name != _OUTPUT})
        if _OUTPUT in tensors:
            read({_EMBEDDING: tensors[_OUTPUT]})

    return replace(tied, open_weights=lambda: partial(read_both, tied.open_weights()))
