"""The Byte Latent Transformer."""
