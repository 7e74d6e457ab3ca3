"""How a Byte Latent Transformer takes part in resolving and building a run."""
