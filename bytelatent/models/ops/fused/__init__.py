"""Faster forms of a block's parts, for a compiled block on a GPU."""
