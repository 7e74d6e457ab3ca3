"""Layers that mix tokens by carrying a state."""
