"""The op library, by family. `Tensor` binds these functions as its methods."""
