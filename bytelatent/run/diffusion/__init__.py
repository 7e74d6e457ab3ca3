"""Block diffusion's part in a run."""
