"""The ops of torch.nn.functional and torch.matmul's family, bound as Tensor methods."""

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

    conv1d = convolution.conv1d
    conv2d = convolution.conv2d
    conv3d = convolution.conv3d
    conv_transpose1d = convolution.conv_transpose1d
    conv_transpose2d = convolution.conv_transpose2d
    conv_transpose3d = convolution.conv_transpose3d

    max_pool1d = pooling.max_pool1d
    max_pool2d = pooling.max_pool2d
    max_pool3d = pooling.max_pool3d
    avg_pool1d = pooling.avg_pool1d
    avg_pool2d = pooling.avg_pool2d
    avg_pool3d = pooling.avg_pool3d
    adaptive_max_pool1d = pooling.adaptive_max_pool1d
    adaptive_max_pool2d = pooling.adaptive_max_pool2d
    adaptive_max_pool3d = pooling.adaptive_max_pool3d
    adaptive_avg_pool1d = pooling.adaptive_avg_pool1d
    adaptive_avg_pool2d = pooling.adaptive_avg_pool2d
    adaptive_avg_pool3d = pooling.adaptive_avg_pool3d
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
