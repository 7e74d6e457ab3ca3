"""How LoRA takes part in resolving and building a run."""
