import jax.numpy as jnp
import numpy as np
import pytest
import torch

import zyxc
from zyxc import DType, Tensor


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_goes_to_pytorch_and_back(dtype):
    source = torch.tensor([[0, 1.5, 3], [100, 0, 7]]).to(getattr(torch, dtype.value)).T
    tensor = zyxc.from_dlpack(source)
    assert tensor.dtype is dtype and tensor.tolist() == source.tolist()
    # A consumer that names no version gets the older kind of capsule.
    for back in torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__()):
        assert back.dtype is source.dtype and back.tolist() == source.tolist()


def test_bf16_goes_to_jax_and_back():
    source = jnp.array([1.5, -(2.0**100)], jnp.bfloat16)
    tensor = zyxc.from_dlpack(source)
    back = jnp.from_dlpack(tensor)
    assert tensor.dtype is DType.BF16 and back.dtype == source.dtype == jnp.bfloat16
    assert tensor.tolist() == back.tolist() == [1.5, -(2.0**100)]


@pytest.mark.parametrize("library", [np, torch])
def test_an_export_without_a_copy_is_refused(library):
    with pytest.raises(BufferError, match="allow a copy"):
        library.from_dlpack(Tensor([1.0]), copy=False)
    assert library.from_dlpack(Tensor([1.0]), copy=True).tolist() == [1]


def test_a_dtype_that_zyxc_lacks_is_refused():
    with pytest.raises(zyxc.DTypeError, match="a dtype that zyxc has"):
        zyxc.from_dlpack(torch.zeros(2, dtype=torch.float8_e5m2))
