"""The Tensor class: a handle, with every op family's functions as its methods."""

from zyxc.tensor.handle import Handle


class Tensor(Handle):
    """An immutable n-dimensional value. Ops follow PyTorch's names, arguments and edge values."""

    __slots__ = ()


Handle.tensor_class = Tensor
