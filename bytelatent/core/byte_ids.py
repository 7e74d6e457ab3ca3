"""The Byte Latent Transformer's vocabulary: four special ids, then the 256 bytes."""

FIRST_BYTE = 4
