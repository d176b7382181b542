"""The ops of torch.nn.functional and torch.matmul's family, bound as Tensor methods."""

from zyxc.tensor.functional import classification, products, softmaxes
from zyxc.tensor.handle import Handle


class FunctionalMethods(Handle):
    """Products, convolution, pooling, norms, attention and losses."""

    __slots__ = ()

    matmul = __matmul__ = products.matmul
    __rmatmul__ = products.reflected_matmul
    mm = products.mm
    bmm = products.bmm
    mv = products.mv
    dot = products.dot
    outer = products.outer
    addmm = products.addmm
    linear = products.linear

    softmax = softmaxes.softmax
    log_softmax = softmaxes.log_softmax

    cross_entropy = classification.cross_entropy
    nll_loss = classification.nll_loss
