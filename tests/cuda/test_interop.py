"""torch.compile and DLPack on device memory. Each runs in a process of its own."""

import copy

import numpy as np
import pytest
import torch

import zyxc
from tests import processes
from tests.patterns.harness import normal


def in_a_new_process(function, is_real):
    script = (
        f"import tests.cuda.test_interop as t; t.{function.__name__}(t.Gpu({is_real})); print(1)"
    )
    assert processes.run(script, ZYXC_BACKEND="", PYTHONWARNINGS="error:zyxc")


class Gpu:
    def __init__(self, is_real):
        self.is_real = is_real
        if is_real:
            self.put, self.get = (
                lambda x: torch.tensor(x).cuda(),
                lambda x: x.detach().cpu().numpy(),
            )
        else:
            from tests.cuda.emulator import gpu, torch_cuda

            torch_cuda.install()
            self.put, self.get, self.calls = (
                torch_cuda.to_device,
                torch_cuda.to_host,
                gpu().driver.calls,
            )

    def assert_no_host_copies(self, work):
        before = None if self.is_real else self.calls.copy()
        result = work()
        if not self.is_real:
            made = self.calls - before
            assert not any(
                "HtoD" in name or "DtoH" in name or "Synchronize" in name for name in made
            )
        return result


def training_step(gpu):
    layers = (
        torch.nn.Linear(24, 32),
        torch.nn.LayerNorm(32),
        torch.nn.GELU(),
        torch.nn.Linear(32, 4),
    )
    on_host = torch.nn.Sequential(*layers)
    model = copy.deepcopy(on_host)
    for layer in model:
        for name, value in list(layer.named_parameters()):
            setattr(layer, name, torch.nn.Parameter(gpu.put(value.detach().numpy())))
    compiled = torch.compile(lambda x: model(x).square().mean(), backend="zyxc")

    def step(x):
        loss = compiled(x)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()), gpu.put(np.float32(1)))]

    with torch.autograd.set_multithreading_enabled(gpu.is_real):
        step(gpu.put(*normal((16, 24))))
        for batch in normal((16, 24), (16, 24)):
            x = gpu.put(batch)
            found = gpu.assert_no_host_copies(lambda x=x: step(x))
            loss = on_host(torch.tensor(batch)).square().mean()
            wanted = loss, *torch.autograd.grad(loss, list(on_host.parameters()))
            for got, want in zip(found, wanted, strict=True):
                np.testing.assert_allclose(gpu.get(got), want.detach(), atol=1e-5)


def views_and_sizes(gpu):
    compiled = torch.compile(lambda x, scale: (x * scale).sum(0), backend="zyxc")
    for rows in (5, 6, 7):
        (array,) = normal((rows, 9))
        for view in (lambda x: x.T, lambda x: x[:, 1:]):  # The second starts at an odd address.
            found = compiled(view(gpu.put(array)), torch.tensor(2.0))
            np.testing.assert_allclose(gpu.get(found), 2 * view(array).sum(0), atol=1e-5)


def dlpack(gpu):
    class Producer:
        """As PyTorch's own `__dlpack__` is, whose streams its CPU build lacks."""

        def __init__(self, tensor):
            self.tensor, self.__dlpack_device__ = tensor, lambda: (2, 0)

        def __dlpack__(self, stream):
            gpu.get(self.tensor)
            return torch.utils.dlpack.to_dlpack(self.tensor)

    (array,) = normal((6, 10))
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, 2:]):
        given = view(gpu.put(array))
        x = zyxc.from_dlpack(given if gpu.is_real else Producer(given))
        assert x.device == "cuda" and x.__dlpack_device__() == (2, 0)
        np.testing.assert_array_equal(np.from_dlpack(x), view(array))
    x = zyxc.Tensor(array, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream or 1
    shared = gpu.assert_no_host_copies(lambda: torch.from_dlpack(x.__dlpack__(stream=stream)))
    np.testing.assert_array_equal(gpu.get(shared), array)
    assert shared.data_ptr() != torch.from_dlpack(x.__dlpack__(stream=stream)).data_ptr()


@pytest.mark.parametrize("check", [training_step, views_and_sizes, dlpack])
def test_on_device_memory(cuda, check):
    if cuda and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    in_a_new_process(check, cuda)
