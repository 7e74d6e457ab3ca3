"""How a mixture of experts takes part in a run."""
