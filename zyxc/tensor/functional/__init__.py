"""The ops of torch.nn.functional and torch.matmul's family, bound as Tensor methods."""

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from zyxc.tensor.functional import (
    attention,
    classification,
    convolution,
    ctc,
    distances,
    embeddings,
    interpolation,
    losses,
    norms,
    pooling,
    products,
    softmaxes,
)
from zyxc.tensor.functional.operands import SPATIAL_AXES
from zyxc.tensor.handle import Handle

P = ParamSpec("P")
R = TypeVar("R")


def _1d_to_3d(op: Callable[Concatenate[int, P], R]) -> list[Callable[P, R]]:
    """The three methods for an op whose first argument is the count of spatial axes."""
    signature = inspect.signature(op)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])

    def over(count: int) -> Callable[P, R]:
        def method(*args: P.args, **kwargs: P.kwargs) -> R:
            return op(count, *args, **kwargs)

        method.__name__ = f"{op.__name__}{count}d"
        method.__qualname__ = f"FunctionalMethods.{method.__name__}"  # where pickle looks for it
        method.__doc__ = (op.__doc__ or "").format(count=count, axes=SPATIAL_AXES[count])
        vars(method)["__signature__"] = signature
        return method

    return list(map(over, SPATIAL_AXES))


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

    conv1d, conv2d, conv3d = _1d_to_3d(convolution.conv)
    conv_transpose1d, conv_transpose2d, conv_transpose3d = _1d_to_3d(convolution.conv_transpose)

    max_pool1d, max_pool2d, max_pool3d = _1d_to_3d(pooling.max_pool)
    avg_pool1d = pooling.avg_pool1d
    avg_pool2d, avg_pool3d = _1d_to_3d(pooling.avg_pool)[1:]
    adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _1d_to_3d(
        pooling.adaptive_max_pool
    )
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _1d_to_3d(
        pooling.adaptive_avg_pool
    )
    interpolate = interpolation.interpolate

    layer_norm = norms.layer_norm
    rms_norm = norms.rms_norm
    group_norm = norms.group_norm
    batch_norm = norms.batch_norm
    instance_norm = norms.instance_norm

    embedding = embeddings.embedding
    rotary_embedding = embeddings.rotary_embedding
    scaled_dot_product_attention = attention.scaled_dot_product_attention

    cross_entropy = classification.cross_entropy
    nll_loss = classification.nll_loss
    mse_loss = losses.mse_loss
    l1_loss = losses.l1_loss
    huber_loss = losses.huber_loss
    smooth_l1_loss = losses.smooth_l1_loss
    binary_cross_entropy = losses.binary_cross_entropy
    binary_cross_entropy_with_logits = losses.binary_cross_entropy_with_logits
    kl_div = losses.kl_div
    ctc_loss = ctc.ctc_loss

    normalize = distances.normalize
    cosine_similarity = distances.cosine_similarity
    pairwise_distance = distances.pairwise_distance
    cosine_embedding_loss = distances.cosine_embedding_loss
    triplet_margin_loss = distances.triplet_margin_loss
