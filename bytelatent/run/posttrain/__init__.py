"""How post-training takes part in resolving and building a run."""
