"""Ranks, and the passes that fit a model to them."""
