"""Writes an inference workload as an ONNX model."""

from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from bench.layers import Layers


@dataclass(frozen=True)
class Value:
    layers: "OnnxLayers"
    name: str

    def __add__(self, other):
        return self.layers.emit("Add", self, other)


class OnnxLayers(Layers):
    def __init__(self, weights):
        super().__init__({name: Value(self, name) for name in weights})
        self.nodes = []

    def emit(self, op, *inputs, outputs=1, **attributes):
        names = [f"value{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, [x.name for x in inputs], names, **attributes))
        values = [Value(self, name) for name in names]
        return values if outputs > 1 else values[0]

    def matmul(self, a, b):
        return self.emit("MatMul", a, b)

    def linear(self, name, x, width):
        weight, bias = self.pair(name)
        return self.matmul(x, weight) + bias

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        window = _window(kernel, stride, kernel // 2)
        return self.emit("Conv", x, *self.pair(name), group=groups, **window)

    def norm(self, name, x):
        return self.emit("LayerNormalization", x, *self.pair(name))

    def embedding(self, name, tokens, rows, width):
        return self.emit("Gather", self.weights[name], tokens)

    def attention(self, query, key, value, heads, causal):
        counts = {"q_num_heads": heads, "kv_num_heads": heads}
        return self.emit("Attention", query, key, value, is_causal=int(causal), **counts)

    def max_pool(self, x, kernel, stride, padding=0):
        return self.emit("MaxPool", x, **_window(kernel, stride, padding))

    def mean_pool(self, x):
        return self.emit("Flatten", self.emit("GlobalAveragePool", x))

    def split(self, x, count):
        return self.emit("Split", x, outputs=count, num_outputs=count, axis=-1)

    def relu(self, x):
        return self.emit("Relu", x)

    def relu6(self, x):
        return self.emit("Clip", x, *(self.emit("Constant", value_float=at) for at in (0.0, 6.0)))

    def gelu(self, x):
        return self.emit("Gelu", x)


def write_onnx(problem, weights, path):
    layers = OnnxLayers(weights)
    inputs = [
        helper.make_tensor_value_info(
            f"input{at}", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for at, x in enumerate(problem.batches()[0])
    ]
    result = problem.output(layers, *(Value(layers, x.name) for x in inputs))
    output = helper.make_tensor_value_info(result.name, onnx.TensorProto.FLOAT, None)
    initializers = [
        numpy_helper.from_array(array.T if array.ndim == 2 and "_weight" in name else array, name)
        for name, array in weights.items()
    ]
    graph = helper.make_graph(layers.nodes, problem.name, inputs, [output], initializers)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)]), path
    )


def _window(kernel, stride, padding):
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
