"""An emulated GPU, on which all of torch's CUDA host code runs and only the kernels do nothing."""
