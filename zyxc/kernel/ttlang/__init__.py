"""Kernels for Tenstorrent's cores, in TT-Lang: dataflow buffers of 32×32 tiles."""
