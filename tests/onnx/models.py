"""Small models for tests, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import zyxc

IR_VERSION = 10


def parsed(text, opset=21, **initializers):
    """A model from ONNX's text syntax. Nodes of the domain `own` are the text's own functions."""
    imports = f'"": {opset}, "own": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]> {text}")
    arrays = (numpy_helper.from_array(array, name) for name, array in initializers.items())
    model.graph.initializer.extend(arrays)
    return model


def of_one_node(op_type, opset, inputs, outputs=1, **attributes):
    """A model and its feeds. An input that is None is left out."""
    names = ["" if array is None else f"x{at}" for at, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op_type, names, [f"y{at}" for at in range(outputs)], **attributes)
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    wanted = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], op_type, given, wanted)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), feeds


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def judged(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, feeds, loaded=None):
    outputs = (loaded or zyxc.onnx.load(model))(**feeds)
    for got, expected in zip(outputs, judged(model, feeds), strict=True):
        np.testing.assert_allclose(got.numpy(), expected, rtol=1e-4, atol=1e-5, strict=True)
