"""OpenVINO, tuned for latency and kept to F32, on the file that `bench.export` wrote."""

from pathlib import Path

import openvino


def prepare(entry, problem, weights, batches):
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": entry.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # It would take BF16 wherever the CPU has it.
    }
    model = openvino.Core().compile_model(Path(entry.folder) / "model.onnx", "CPU", settings)
    request = model.create_infer_request()
    return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0], batches
