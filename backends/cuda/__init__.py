"""The CUDA backend, through pycuda and cuda-bindings."""
