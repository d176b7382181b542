"""A matmul as a library's batched GEMM, with its bias and its ReLU."""

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.gpu.shared_tiles import GpuGemmView
from zyxc.kernel.ir.computation import Apply, Computation, Element, Expression, Literal, walk
from zyxc.kernel.ir.index import volume
from zyxc.kernel.libraries.staging import LibraryCall, operands_of, result_dtype

_MAX_GROWTH = 2  # of an operand when it is copied. A convolution's windows would be far more.


def describe_gemm(call: LibraryCall, computation: Computation, is_fast: bool) -> None:
    if not (view := GpuGemmView.of(computation)):
        raise Unsupported
    product, batch, m, n, k = (
        view.reduction,
        view.batch_axes,
        view.a.axes,
        view.b.axes,
        view.a.k_axes,
    )
    a, b = operands_of(product)[:: 1 if view.a.value is product.factors[0] else -1]
    for operand, axes in ((a, m), (b, n)):
        read = {each.buffer for each in walk([operand]) if isinstance(each, Element)}
        if volume([*batch, *axes, *k]) > _MAX_GROWTH * sum(each.size for each in read):
            raise Unsupported
    transposed = (
        call.operand("a", a, [*batch, *m, *k], [*batch, *k, *m]),
        call.operand("b", b, [*batch, *k, *n], [*batch, *n, *k]),
    )
    result: Expression = product
    dtype, has_relu = result_dtype(computation, product, a.dtype), False
    if dtype is DType.F32 and (biased := _only_user(computation, result, Op.ADD)):
        bias = _other_operand(biased, result)
        if bias.axes == set(n) and isinstance(bias, Element):
            call.operand("bias", bias, n)
            result = biased
    # A library's ReLU may turn NaN into zero.
    if is_fast and (rectified := _only_user(computation, result, Op.MAX)):
        floor = _other_operand(rectified, result)
        if has_relu := isinstance(floor, Literal) and not floor.bits:
            result = rectified
    call.result("c", result, dtype, [*batch, *m, *n], computation.outputs)
    call.call = {
        "sizes": [volume(axes) for axes in (batch, m, n, k)],
        "transposed": transposed,
        "dtypes": [a.dtype.name, dtype.name],
        "has_relu": has_relu,
        "is_fast": is_fast,
    }


def _only_user(computation: Computation, value: Expression, op: Op) -> Apply | None:
    users = [each for each in computation.expressions if value in each.parts]
    is_stored = any(own is value for _, own in computation.outputs)
    if len(users) == 1 and isinstance(user := users[0], Apply) and not is_stored:
        return user if user.op is op else None
    return None


def _other_operand(binary: Apply, operand: Expression) -> Expression:
    return binary.operands[binary.operands[0] is operand]
