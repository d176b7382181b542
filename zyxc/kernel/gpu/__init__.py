"""The schedule templates for GPUs. A group is CUDA's thread block, a subgroup its warp."""
