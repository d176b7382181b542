"""The ops of torch.nn.functional and torch.matmul's family, bound as Tensor methods."""

from zyxc.tensor.handle import Handle


class FunctionalMethods(Handle):
    """Products, convolution, pooling, norms, attention and losses."""

    __slots__ = ()
