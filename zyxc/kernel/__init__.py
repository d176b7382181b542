"""Kernel generation: a fused op is lowered to a computation, then scheduled into loop IR."""
