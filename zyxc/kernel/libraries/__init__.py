"""Fused ops as calls of a vendor's library, between generated kernels that do the rest."""
