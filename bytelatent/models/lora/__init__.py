"""Low-rank adapters on a frozen model."""
