name: block_diffusion
