"""Every Hugging Face architecture that is read and written, by its model_type."""

from bytelatent.core.built_ins import OWN_FAMILIES
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.pretrained.hf.blt import BLT
from bytelatent.pretrained.hf.dense_families import DENSE_FAMILIES
from bytelatent.pretrained.hf.diffusion_gemma import DIFFUSION_GEMMA
from bytelatent.pretrained.hf.family import Family
from bytelatent.pretrained.hf.hybrid_families import HYBRID_FAMILIES
from bytelatent.pretrained.hf.moe_families import MOE_FAMILIES

FAMILIES = DENSE_FAMILIES | MOE_FAMILIES | HYBRID_FAMILIES
FAMILIES |= {"diffusion_gemma": DIFFUSION_GEMMA, "blt": BLT}


def family_names() -> list[str]:
    """With those that plugins have registered."""
    return [*FAMILIES, *(name for name in OWN_FAMILIES.own if name not in FAMILIES)]


def is_family(model_type: str) -> bool:
    return model_type in OWN_FAMILIES or model_type in FAMILIES


def check_family(name: object) -> None:
    """As `model.family` gives it."""
    if name is not None and not is_family(str(name)):
        raise UserError(
            f"model.family={name} is none of {', '.join(family_names())}. For one of your own, "
            "add 'plugins=[FILE]'."
        )


def find_family(model_type: str) -> Family:
    """A plugin's comes first, so that it keeps working if a later release has that type too."""
    if model_type not in OWN_FAMILIES:
        return built_in_family(model_type)
    family = OWN_FAMILIES.find(model_type, "model.family")()
    if not isinstance(family, Family):
        raise UserError(f"The function that is registered as {model_type} must return a bl.Family.")
    return family


def built_in_family(model_type: str) -> Family:
    """The library's table for a `model_type`, from which `dataclasses.replace` makes another."""
    if model_type not in FAMILIES:
        raise UserError(
            f"There is no family {model_type}.{did_you_mean(model_type, FAMILIES)} "
            f"These are built in: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
