"""Sizes a run without starting it."""
