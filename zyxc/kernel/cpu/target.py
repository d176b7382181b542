"""The CPU target description, and the cost model that its templates share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import SLOW_OPS, Op
from zyxc.kernel.emitter import LANES_TO_SHUFFLE
from zyxc.kernel.ir.computation import (
    Apply,
    Computation,
    Element,
    Expression,
    Guarded,
    Lookup,
    Output,
    Reduce,
    walk,
)
from zyxc.kernel.ir.index import Variable, ceil_div, volume
from zyxc.kernel.ir.loops import Buffer, Intrinsic

# The F32 functions that are vectorized. The others go to libm one element at a time.
VECTOR_FUNCTIONS = frozenset(
    {Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG1P, Op.TANH, Op.ERF, Op.SIN, Op.COS}
)

_CYCLES_PER_SECOND = 3e9
_BYTES_PER_CYCLE = 12  # between one core and the shared cache
_CALL_SECONDS = 2e-8
_POST_SECONDS = 6e-8  # for each thread that is given a share
_BARRIER_SECONDS = 1.1e-6  # includes fetching inputs from the other cores' caches


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    registers: int
    level1_bytes: int
    level2_bytes: int
    threads: int
    # Not in `repr`, which goes into the device's fingerprint: the compiler's macros there imply it.
    dots: frozenset[Intrinsic] = field(default=frozenset(), repr=False)

    def lanes(self, computation: Computation) -> int:
        dtypes = {expression.dtype for expression in computation.expressions if expression.axes}
        is_wide = DType.F64 in dtypes or (
            DType.F32 not in dtypes and any(dtype.itemsize == 8 for dtype in dtypes)
        )
        return self.vector_bytes // (8 if is_wide else 4)

    @staticmethod
    def seconds(cycles: float, traffic: float, threads: int, balance: float = 1.0) -> float:
        """For one function that computes for `cycles` and moves `traffic` bytes, in all."""
        moving = traffic / _BYTES_PER_CYCLE
        total = max(cycles, moving) + 0.3 * min(cycles, moving)
        launch = _BARRIER_SECONDS + _POST_SECONDS * threads if threads > 1 else _CALL_SECONDS
        return total / (threads * balance) / _CYCLES_PER_SECOND + launch


def load_balance(tasks: int, threads: int) -> float:
    """The fraction of the threads' time that equal tasks keep busy."""
    return tasks / (ceil_div(tasks, threads) * threads)


def traffic(computation: Computation, weight: Callable[[Buffer], float] = lambda _: 1) -> int:
    """A lower bound on the bytes read and written, each buffer's times its `weight`."""
    touched: dict[Buffer, int] = {}
    for access in computation.accesses:
        nbytes = access.dtype.itemsize * volume(access.axes)
        touched[access.buffer] = min(access.buffer.nbytes, touched.get(access.buffer, 0) + nbytes)
    touched = {buffer: int(nbytes * weight(buffer)) for buffer, nbytes in touched.items()}
    # A cache line that is written is first read.
    return sum(touched.values()) + sum(touched[o.target.buffer] for o in computation.outputs) // 2


def stride_along(element: Element, axis: Variable | None) -> int | None:
    """The element's stride along `axis`, or None if it varies."""
    if axis is None:
        return 0
    if any(isinstance(v, Lookup) and axis in v.value.axes for v in element.index.variables):
        return None
    return element.index.stride(axis)


def step_cycles(
    values: Iterable[Expression],
    outputs: Iterable[Output],
    axis: Variable | None,
    lanes: int,
    innermost: Variable | None = None,
) -> float:
    """Cycles to compute one vector along `axis` of `values` and `outputs`, without reductions.

    What does not depend on the `innermost` loop, by default `axis`, is taken to be hoisted out of
    it.
    """
    outputs, innermost = list(outputs), innermost or axis
    trips = ceil_div(innermost.extent, lanes if innermost is axis else 1) if innermost else 1

    def cycles_of(roots: list[Expression]) -> float:
        return sum(
            own_cycles(each) / (1 if innermost in each.axes else trips)
            for each in walk(roots, lambda inner: isinstance(inner, Reduce | Guarded))
            if each.axes
        )

    def own_cycles(expression: Expression) -> float:
        width = lanes if axis in expression.axes else 1
        if isinstance(expression, Element):
            stride = stride_along(expression, axis)
            if stride == 2 and width >= LANES_TO_SHUFFLE:
                return 2.0
            return 0.5 if stride in (0, 1) else width * (1.0 if stride else 3.0)
        if isinstance(expression, Apply):
            return _operation_cycles(expression, width)
        is_regular = axis is None or all(i.stride(axis) is not None for i in expression.indices)
        cycles = (0.7 if is_regular else 3.0 * width) if expression.indices else 0.0
        if isinstance(expression, Guarded):
            sides = [cycles_of([side]) for side in (expression.inside, expression.outside)]
            cycles += max(sides) if is_regular else sum(sides)
        return cycles

    stores = sum(1.0 if stride_along(o.target, axis) in (0, 1) else 1.5 * lanes for o in outputs)
    return stores + cycles_of([*values, *(output.value for output in outputs)])


def _operation_cycles(operation: Apply, lanes: int) -> float:
    op, dtype = operation.op, operation.dtype
    if op in VECTOR_FUNCTIONS and dtype is DType.F32:
        return 9.0
    if op is Op.DIV and not dtype.is_float:
        return 6.0 * lanes
    if op in SLOW_OPS:
        return SLOW_OPS[op].vector_cycles or 30.0 * lanes
    return 1.0 if op in (Op.MAX, Op.MIN) else 0.4
