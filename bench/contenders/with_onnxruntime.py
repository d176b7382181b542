"""ONNX Runtime, with all of its graph optimizations, on the file that `bench.export` wrote."""

from pathlib import Path

import onnxruntime


def session_for(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def prepare(entry, problem, weights, batches):
    session = session_for(Path(entry.folder) / "model.onnx", entry.threads)
    names = [argument.name for argument in session.get_inputs()]
    feeds = [dict(zip(names, batch, strict=True)) for batch in batches]
    return lambda feed: session.run(None, feed)[0], feeds
