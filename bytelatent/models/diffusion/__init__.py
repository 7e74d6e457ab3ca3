"""Block diffusion."""
