"""Saving, loading and pruning."""
