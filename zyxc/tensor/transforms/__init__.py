"""Function transforms: loops, branches, differentiation and vectorization."""
