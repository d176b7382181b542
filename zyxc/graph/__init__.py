"""The tensor IR: typed, immutable nodes over a few primitives, with gradients and an oracle."""
