"""Products of matrices."""

from zyxc import linalg
from zyxc.graph.dtypes import DType
from zyxc.onnx.table import op
from zyxc.tensor.functional.einsum import einsum
from zyxc.tensor.tensor import Tensor


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    is_exact = not (alpha % 1 or beta % 1)
    working = a.dtype.accumulator if a.dtype.is_float or is_exact else DType.F64
    result = _times(left.to(working) @ right.to(working), alpha)
    if c is not None and beta:
        result = result + _times(c.to(working), beta).expand(result.shape)
    return result.to(a.dtype)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * (factor if x.dtype.is_float else int(factor))


@op("Einsum")
def summed_product(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands).to(operands[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    return linalg.det(x.to(x.dtype.accumulator)).to(x.dtype)
