"""Lowering a fused op to computations: views become index arithmetic."""
