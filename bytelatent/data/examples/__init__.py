"""Finite sets of examples, for post-training."""
