"""Wiring: builds the components that a config describes."""
