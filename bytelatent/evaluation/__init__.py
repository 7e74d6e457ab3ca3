"""Validation loss and lm-eval tasks."""
