"""Kernels, and the choice among them."""
