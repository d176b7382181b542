"""Triton as a second generator, for matmuls and for tiled kernels such as attention."""
