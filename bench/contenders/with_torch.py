"""PyTorch, eager or compiled, with fused Adam, channels-last images and fused attention."""

import torch
from torch.nn import functional

from bench.layers import TorchLikeLayers
from bench.workloads import LEARNING_RATE

_DTYPES = {"bf16": torch.bfloat16}


class TorchLayers(TorchLikeLayers):
    def linear(self, name, x, width, bias=True):
        return functional.linear(x, *self.pair(name, bias))

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        return functional.conv2d(x, *self.pair(name, bias), stride, kernel // 2, groups=groups)

    def norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], *self.pair(name))

    def rms_norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}_weight"], 1e-5)

    def batch_norm(self, name, x):
        return functional.batch_norm(x, None, None, *self.pair(name), training=True)

    def embedding(self, name, tokens, rows, width):
        return functional.embedding(tokens, self.weights[name])

    def attention(self, query, key, value, heads, causal):
        query, key, value = (
            x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        return mixed.transpose(1, 2).flatten(2)

    def max_pool(self, x, kernel, stride, padding=0):
        return functional.max_pool2d(x, kernel, stride, padding)

    def concatenate(self, *parts):
        return torch.cat(parts, -1)

    def zeros(self, *shape):
        return next(iter(self.weights.values())).new_zeros(shape)

    def relu(self, x):
        return x.relu_()

    def relu6(self, x):
        return functional.relu6(x, inplace=True)

    silu = staticmethod(functional.silu)
    gelu = staticmethod(functional.gelu)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)
    cross_entropy = staticmethod(functional.cross_entropy)


class FusedLstmLayers(TorchLayers):
    """The library kernel behind `torch.nn.LSTM`, in place of unrolled steps."""

    def lstm(self, x, width):
        weights, biases = zip(self.pair("input"), self.pair("hidden"), strict=True)
        start = x.new_zeros(1, len(x), width)
        options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
        _, hidden, _ = torch.lstm(
            x, (start, start), [*weights, *biases], train=True, batch_first=True, **options
        )
        return hidden[0]


class Model(torch.nn.Module):
    def __init__(self, problem, layers, weights, device="cpu", precision=None):
        super().__init__()
        self.problem, self.layers = problem, layers
        self._autocast = precision and {"device_type": device, "dtype": _DTYPES[precision]}
        self.weights = torch.nn.ParameterDict(
            {name: torch.nn.Parameter(_tensor(array, device)) for name, array in weights.items()}
        )
        # Looking a name up in a plain dict is quicker.
        self.by_name = dict(self.weights)

    def forward(self, *batch):
        weights = self.weights if torch.compiler.is_compiling() else self.by_name
        if not self._autocast:
            return self.problem.output(self.layers(weights), *batch)
        with torch.autocast(**self._autocast):
            return self.problem.output(self.layers(weights), *batch).float()


def prepare(entry, problem, weights, batches):
    torch.set_num_threads(entry.threads)
    torch.set_grad_enabled(problem.trains)
    layers = FusedLstmLayers if entry.contender == "torch.nn.LSTM" else TorchLayers
    is_zyxcs = entry.contender == "zyxc:torch.compile"
    device = "cpu" if entry.device == "c" or entry.is_emulated or is_zyxcs else _use_gpu()
    model = Model(problem, layers, weights, device, entry.precision).train(problem.trains)
    if entry.contender == "torch.compile":
        options = {"cpp_wrapper": device != "cuda", "freezing": not problem.trains}
        model.compile(fullgraph=True, options=options)
    elif is_zyxcs:
        options = {"tune": entry.tune, "disable": entry.disable, "freezing": not problem.trains}
        model.compile(fullgraph=True, backend="zyxc", options=options)
    batches = [[_tensor(array, device) for array in batch] for batch in batches]
    if entry.contender == "torch.compile" and device == "cuda":
        return _in_one_cuda_graph(model, batches[0]), batches
    if not problem.trains:
        return lambda batch: model(*batch).cpu().numpy(), batches
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, batches


def _in_one_cuda_graph(model, batch):
    """The whole step, with its optimizer. The steps that warm it up are undone."""
    given, parameters = [each.clone() for each in batch], list(model.parameters())
    initial, optimizer = [each.detach().clone() for each in parameters], None
    if model.training:
        optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE, fused=True, capturable=True)

    def run():
        model.zero_grad()
        result = model(*given)
        if optimizer:
            result.backward()
            optimizer.step()
        return result.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = run()
    for parameter, value in zip(parameters, initial, strict=True) if optimizer else ():
        parameter.detach().copy_(value)
        torch._foreach_zero_(list(optimizer.state[parameter].values()))

    def step(batch):
        torch._foreach_copy_(given, batch)
        graph.replay()
        return result.item() if optimizer else result.cpu().numpy()

    return step


def _use_gpu():
    """In full F32, as zyxc is."""
    if not (found := torch.accelerator.current_accelerator(check_available=True)):
        raise SystemExit("this build of PyTorch reaches no GPU; install one that does")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    return found.type


def _tensor(array, device="cpu"):
    # A copy, because PyTorch aligns its own memory and NumPy does not.
    layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
    return torch.from_numpy(array).to(device, copy=True, memory_format=layout)
