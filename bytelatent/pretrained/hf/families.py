"""Every Hugging Face architecture that is read and written, by its model_type."""

from bytelatent.pretrained.hf.blt import BLT
from bytelatent.pretrained.hf.dense_families import DENSE_FAMILIES
from bytelatent.pretrained.hf.diffusion_gemma import DIFFUSION_GEMMA
from bytelatent.pretrained.hf.moe_families import MOE_FAMILIES

FAMILIES = DENSE_FAMILIES | MOE_FAMILIES | {"diffusion_gemma": DIFFUSION_GEMMA, "blt": BLT}
