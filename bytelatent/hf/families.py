"""Every Hugging Face architecture that is read and written, by its model_type."""

from bytelatent.hf.blt import BLT
from bytelatent.hf.dense_families import DENSE_FAMILIES
from bytelatent.hf.diffusion_gemma import DIFFUSION_GEMMA
from bytelatent.hf.moe_families import MOE_FAMILIES

FAMILIES = DENSE_FAMILIES | MOE_FAMILIES | {"diffusion_gemma": DIFFUSION_GEMMA, "blt": BLT}
