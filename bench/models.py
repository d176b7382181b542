"""Each model, written once for every framework. `layers` is a `bench.layers.Layers`."""

import functools


def mlp(layers, size, x):
    x = layers.relu(layers.linear("hidden", x, size.hidden))
    return layers.linear("head", x, size.classes)


def cnn(layers, size, x):
    for index, channels in enumerate(size.channels):
        x = layers.relu(layers.convolution(f"convolution{index}", x, channels, 3))
        x = layers.max_pool(x, 2, 2)
    return layers.linear("head", layers.flatten(x), size.classes)


def lstm(layers, size, x):
    return layers.linear("head", layers.lstm(x, size.hidden), size.classes)


def gpt(layers, size, tokens):
    x = _embed(layers, size, tokens)
    for name in (f"layer{index}" for index in range(size.depth)):
        x = x + _attend(layers, size, name, layers.norm(f"{name}_norm1", x), causal=True)
        x = x + _feed_forward(layers, size, name, layers.norm(f"{name}_norm2", x))
    return layers.linear("head", layers.norm("norm", x), size.classes)


def lm(layers, size, tokens, cos, sin):
    """As Llama is: RMSNorm, rotary positions, SwiGLU and no biases."""
    width = 2 * size.pairs * size.heads
    linear = functools.partial(layers.linear, bias=False)

    def rotated(x):
        a, b = layers.split(x.reshape(*x.shape[:2], size.heads, -1), 2)
        return layers.concatenate(a * cos - b * sin, b * cos + a * sin).reshape(x.shape)

    x = layers.embedding("words", tokens, size.classes, width)
    for name in (f"layer{index}" for index in range(size.depth)):
        y = layers.rms_norm(f"{name}_norm1", x)
        query, key, value = (linear(f"{name}_{part}", y, width) for part in "qkv")
        y = layers.attention(rotated(query), rotated(key), value, size.heads, causal=True)
        x = x + linear(f"{name}_mix", y, width)
        y = layers.rms_norm(f"{name}_norm2", x)
        gate, up = (linear(f"{name}_{part}", y, size.hidden) for part in ("gate", "up"))
        x = x + linear(f"{name}_down", layers.silu(gate) * up, width)
    return linear("head", layers.rms_norm("norm", x), size.classes)


def ode(layers, size, x):
    """RK4 over one unit of time. The last state serves as the logits."""
    dt = 1 / size.steps

    def slope(y):
        hidden = layers.tanh(layers.linear("hidden", y, size.hidden))
        return layers.linear("slope", hidden, size.classes)

    def step(y):
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return layers.repeat(step, x, size.steps)


def bert(layers, size, tokens):
    x = layers.norm("norm", _embed(layers, size, tokens) + layers.table("segment", 1, size.width))
    for name in (f"layer{index}" for index in range(size.depth)):
        x = layers.norm(f"{name}_norm1", x + _attend(layers, size, name, x, causal=False))
        x = layers.norm(f"{name}_norm2", x + _feed_forward(layers, size, name, x))
    return x


def resnet(layers, size, x):
    """Batch norms are folded into the convolutions, which is why those have biases."""
    x = layers.relu(layers.convolution("stem", x, size.narrow[0], 7, stride=2))
    x = layers.max_pool(x, 3, 2, padding=1)
    for stage, (depth, narrow, wide) in enumerate(
        zip(size.depths, size.narrow, size.wide, strict=True)
    ):
        for block in range(depth):
            name, stride = f"stage{stage}_block{block}", 2 if stage and not block else 1
            y = layers.relu(layers.convolution(f"{name}_reduce", x, narrow, 1))
            y = layers.relu(layers.convolution(f"{name}_spatial", y, narrow, 3, stride))
            y = layers.convolution(f"{name}_expand", y, wide, 1)
            if block == 0:
                x = layers.convolution(f"{name}_shortcut", x, wide, 1, stride)
            x = layers.relu(y + x)
    return layers.linear("head", layers.mean_pool(x), size.classes)


def mobilenet(layers, size, x, batch_norm=False):
    """MobileNetV2. Without `batch_norm`, the norms are folded into the convolutions."""

    def convolve(name, x, *shape):
        x = layers.convolution(name, x, *shape, bias=not batch_norm)
        return layers.batch_norm(f"{name}_norm", x) if batch_norm else x

    x, before = layers.relu6(convolve("stem", x, size.stem, 3, 2)), size.stem
    for stage, (depth, channels) in enumerate(zip(size.depths, size.channels, strict=True)):
        for block in range(depth):
            name = f"stage{stage}_block{block}"
            stride = 2 if stage in (1, 2, 3, 5) and not block else 1
            wide = before * size.expansion if stage else before
            y = layers.relu6(convolve(f"{name}_expand", x, wide, 1)) if stage else x
            y = layers.relu6(convolve(f"{name}_depthwise", y, wide, 3, stride, wide))
            y = convolve(f"{name}_project", y, channels, 1)
            x, before = x + y if block else y, channels
    x = layers.relu6(convolve("top", x, size.top, 1))
    return layers.linear("head", layers.mean_pool(x), size.classes)


def attention(layers, size, query, key, value):
    return layers.attention(query, key, value, size.heads, causal=True)


def trained_attention(layers, size, x):
    """Next to nothing but attention, forward and backward."""
    operands = (x + layers.table(name, 1, size.classes) for name in ("query", "key", "value"))
    return attention(layers, size, *operands)


def matmul(layers, size, a, b):
    return layers.matmul(a, b)


def increment(layers, size, x):
    return x + 1


def _embed(layers, size, tokens):
    words = layers.embedding("words", tokens, size.classes, size.width)
    return words + layers.table("positions", size.tokens, size.width)


def _attend(layers, size, name, x, causal):
    query, key, value = layers.split(layers.linear(f"{name}_qkv", x, 3 * size.width), 3)
    mixed = layers.attention(query, key, value, size.heads, causal)
    return layers.linear(f"{name}_mix", mixed, size.width)


def _feed_forward(layers, size, name, x):
    x = layers.gelu(layers.linear(f"{name}_up", x, size.hidden))
    return layers.linear(f"{name}_down", x, size.width)
