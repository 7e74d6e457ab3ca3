"""How distillation takes part in resolving, building and planning a run."""
