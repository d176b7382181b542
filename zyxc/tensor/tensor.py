"""The Tensor class: a handle, with every op family's functions as its methods."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from zyxc.errors import DTypeError
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.tensor import roles
from zyxc.tensor.functional import FunctionalMethods
from zyxc.tensor.handle import Handle
from zyxc.tensor.ops import (
    activations,
    arithmetic,
    conversion,
    counting,
    creation,
    diagonals,
    dynamic,
    indexing,
    joining,
    logic,
    mathematics,
    ordering,
    random,
    reductions,
    scattering,
    views,
)
from zyxc.tensor.ops.arithmetic import reflected


class _FunctionOrMethod:
    """A descriptor that gives one function on the class and a different method on instances."""

    def __init__(self, function: Callable[..., Tensor], method: Callable[..., Tensor]) -> None:
        self._function = function
        self._method = method

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Callable[..., Tensor]:
        return self._function if tensor is None else MethodType(self._method, tensor)


def _refuse_uniform(self: Tensor, *arguments: Any, **keywords: Any) -> NoReturn:
    raise DTypeError(
        "tensors are values, so x.uniform_() cannot fill one; "
        "write x.assign(Tensor.uniform_(x.shape, from_=low, to_=high))"
    )


def _missing(self: Tensor, name: str) -> NoReturn:
    """Raise AttributeError, with a hint for attributes that only PyTorch has."""
    message = f"'Tensor' object has no attribute {name!r}"
    if name in ("backward", "grad"):
        message += "; record on a zyxc.Tape and call tape.gradient(target, sources)"
    elif name in ("values", "indices"):
        message += "; only max(dim) and min(dim) give that, so otherwise use argmax and argmin"
    elif name == "data" or (name.endswith("_") and not name.startswith("_")):
        message += "; tensors are values, so compute the new one and pass it to assign()"
    raise AttributeError(message, name=name, obj=self)


class Tensor(FunctionalMethods):
    """An immutable n-dimensional value. Ops follow PyTorch's names, arguments and edge values.

    >>> x = Tensor([[1.0, -2.0], [3.0, 4.0]])
    >>> (x.relu() * 2).sum(dim=1).tolist()
    [2.0, 14.0]
    """

    __slots__ = ()

    # Makes NumPy leave `array + tensor` to the reflected operators.
    __array_priority__ = 1000
    __hash__ = object.__hash__
    if not TYPE_CHECKING:
        __getattr__ = _missing

    requires_grad = property(roles.requires_grad, roles.requires_grad_)  # type: ignore[arg-type]
    requires_grad_ = roles.requires_grad_
    __iadd__ = roles.augmented(arithmetic.add, "+")
    __isub__ = roles.augmented(arithmetic.sub, "-")
    __imul__ = roles.augmented(arithmetic.mul, "*")
    __itruediv__ = roles.augmented(arithmetic.div, "/")
    __ifloordiv__ = roles.augmented(arithmetic.floor_divide, "//")
    __imod__ = roles.augmented(arithmetic.remainder, "%")
    __ipow__ = roles.augmented(arithmetic.pow, "**")
    __iand__ = roles.augmented(logic.bitwise_and, "&")
    __ior__ = roles.augmented(logic.bitwise_or, "|")
    __ixor__ = roles.augmented(logic.bitwise_xor, "^")
    __imatmul__ = roles.augmented(FunctionalMethods.matmul, "@")

    dynamic = dynamic.dynamic

    # Creation
    zeros = staticmethod(creation.zeros)
    ones = staticmethod(creation.ones)
    full = staticmethod(creation.full)
    eye = staticmethod(creation.eye)
    arange = staticmethod(creation.arange)
    linspace = staticmethod(creation.linspace)
    zeros_like = creation.zeros_like
    ones_like = creation.ones_like
    full_like = creation.full_like
    new_zeros = creation.new_zeros
    new_ones = creation.new_ones
    new_full = creation.new_full
    new_tensor = creation.new_tensor

    # Random draws
    rand = staticmethod(random.rand)
    randn = staticmethod(random.randn)
    randint = staticmethod(random.randint)
    randperm = staticmethod(random.randperm)
    uniform_ = _FunctionOrMethod(random.uniform_, _refuse_uniform)
    rand_like = random.rand_like
    randn_like = random.randn_like
    bernoulli = random.bernoulli
    multinomial = random.multinomial
    dropout = random.dropout
    dropout1d = random.dropout1d
    dropout2d = random.dropout2d
    dropout3d = random.dropout3d

    # Dtypes, devices and shape
    to = conversion.to
    cpu = conversion.cpu
    type_as = conversion.type_as
    bitcast = conversion.bitcast
    detach = conversion.detach
    clone = contiguous = conversion.clone
    size = conversion.size
    dim = conversion.dim
    element_size = conversion.element_size
    is_floating_point = conversion.is_floating_point
    half = conversion.cast_to(DType.F16)
    bfloat16 = conversion.cast_to(DType.BF16)
    float = conversion.cast_to(DType.F32)
    double = conversion.cast_to(DType.F64)
    char = conversion.cast_to(DType.I8)
    short = conversion.cast_to(DType.I16)
    int = conversion.cast_to(DType.I32)
    long = conversion.cast_to(DType.I64)
    byte = conversion.cast_to(DType.U8)
    bool = conversion.cast_to(DType.Bool)

    # Arithmetic
    add = __add__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = arithmetic.mul
    div = __truediv__ = arithmetic.div
    floor_divide = __floordiv__ = arithmetic.floor_divide
    remainder = __mod__ = arithmetic.remainder
    pow = __pow__ = arithmetic.pow
    neg = __neg__ = arithmetic.neg
    abs = __abs__ = arithmetic.abs
    __pos__ = arithmetic.positive
    __radd__ = reflected(arithmetic.add)
    __rsub__ = reflected(arithmetic.sub)
    __rmul__ = reflected(arithmetic.mul)
    __rtruediv__ = reflected(arithmetic.div)
    __rfloordiv__ = reflected(arithmetic.floor_divide)
    __rmod__ = reflected(arithmetic.remainder)
    __rpow__ = reflected(arithmetic.pow)
    fmod = arithmetic.fmod
    sign = arithmetic.sign
    square = arithmetic.square
    reciprocal = arithmetic.reciprocal
    rsqrt = arithmetic.rsqrt
    lerp = arithmetic.lerp
    addcmul = arithmetic.addcmul
    addcdiv = arithmetic.addcdiv

    # Comparisons, logic and choice
    eq = logic.eq
    ne = logic.ne
    lt = __lt__ = logic.lt
    le = __le__ = logic.le
    gt = __gt__ = logic.gt
    ge = __ge__ = logic.ge
    __eq__ = logic.or_identity(logic.eq)
    __ne__ = logic.or_identity(logic.ne)
    bitwise_and = __and__ = logic.bitwise_and
    bitwise_or = __or__ = logic.bitwise_or
    bitwise_xor = __xor__ = logic.bitwise_xor
    bitwise_left_shift = __lshift__ = logic.bitwise_left_shift
    bitwise_right_shift = __rshift__ = logic.bitwise_right_shift
    bitwise_not = __invert__ = logic.bitwise_not
    __rand__ = reflected(logic.bitwise_and)
    __ror__ = reflected(logic.bitwise_or)
    __rxor__ = reflected(logic.bitwise_xor)
    __rlshift__ = reflected(logic.bitwise_left_shift)
    __rrshift__ = reflected(logic.bitwise_right_shift)
    logical_and = logic.logical_and
    logical_or = logic.logical_or
    logical_xor = logic.logical_xor
    logical_not = logic.logical_not
    isnan = logic.isnan
    isinf = logic.isinf
    isposinf = logic.isposinf
    isneginf = logic.isneginf
    isfinite = logic.isfinite
    isclose = logic.isclose
    allclose = logic.allclose
    equal = logic.equal
    __contains__ = logic.contains
    where = _FunctionOrMethod(logic.where, logic.keep_where)
    masked_fill = logic.masked_fill
    maximum = logic.maximum
    minimum = logic.minimum
    fmax = logic.fmax
    fmin = logic.fmin
    clamp = clip = logic.clamp
    clamp_min = logic.clamp_min
    clamp_max = logic.clamp_max
    nan_to_num = logic.nan_to_num

    # Mathematical functions
    sqrt = mathematics.primitive(Op.SQRT)
    exp = mathematics.primitive(Op.EXP)
    exp2 = mathematics.primitive(Op.EXP2)
    expm1 = mathematics.primitive(Op.EXPM1)
    log = mathematics.primitive(Op.LOG)
    log2 = mathematics.primitive(Op.LOG2)
    log10 = mathematics.primitive(Op.LOG10)
    log1p = mathematics.primitive(Op.LOG1P)
    sin = mathematics.primitive(Op.SIN)
    cos = mathematics.primitive(Op.COS)
    tan = mathematics.primitive(Op.TAN)
    asin = mathematics.primitive(Op.ASIN)
    acos = mathematics.primitive(Op.ACOS)
    atan = mathematics.primitive(Op.ATAN)
    sinh = mathematics.primitive(Op.SINH)
    cosh = mathematics.primitive(Op.COSH)
    tanh = mathematics.primitive(Op.TANH)
    asinh = mathematics.primitive(Op.ASINH)
    acosh = mathematics.primitive(Op.ACOSH)
    atanh = mathematics.primitive(Op.ATANH)
    erf = mathematics.primitive(Op.ERF)
    erfc = mathematics.primitive(Op.ERFC)
    floor = mathematics.rounding(Op.FLOOR)
    ceil = mathematics.rounding(Op.CEIL)
    trunc = mathematics.rounding(Op.TRUNC)
    round = mathematics.round
    frac = mathematics.frac
    signbit = mathematics.signbit
    copysign = mathematics.copysign
    deg2rad = mathematics.deg2rad
    rad2deg = mathematics.rad2deg
    atan2 = mathematics.atan2
    hypot = mathematics.hypot
    logaddexp = mathematics.logaddexp
    xlogy = mathematics.xlogy
    logit = mathematics.logit
    sinc = mathematics.sinc
    erfinv = mathematics.erfinv

    # Activations
    relu = activations.relu
    relu6 = activations.relu6
    leaky_relu = activations.leaky_relu
    prelu = activations.prelu
    elu = activations.elu
    selu = activations.selu
    celu = activations.celu
    gelu = activations.gelu
    silu = swish = activations.silu
    mish = activations.mish
    softplus = activations.softplus
    sigmoid = activations.sigmoid
    logsigmoid = activations.logsigmoid
    softsign = activations.softsign
    tanhshrink = activations.tanhshrink
    hardtanh = activations.hardtanh
    hardsigmoid = activations.hardsigmoid
    hardswish = activations.hardswish
    hardshrink = activations.hardshrink
    softshrink = activations.softshrink
    threshold = activations.threshold
    glu = activations.glu

    # Reductions
    sum = reductions.sum
    prod = reductions.prod
    mean = reductions.mean
    nansum = reductions.nansum
    nanmean = reductions.nanmean
    count_nonzero = reductions.count_nonzero
    any = reductions.any
    all = reductions.all
    max = reductions.max
    min = reductions.min
    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    argmin = reductions.argmin
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    logsumexp = reductions.logsumexp

    # Scans and sorting
    cumsum = ordering.cumsum
    cumprod = ordering.cumprod
    cummax = ordering.cummax
    cummin = ordering.cummin
    logcumsumexp = ordering.logcumsumexp
    diff = ordering.diff
    sort = ordering.sort
    argsort = ordering.argsort
    topk = ordering.topk
    kthvalue = ordering.kthvalue
    median = ordering.median

    # Counting
    searchsorted = counting.searchsorted
    bucketize = counting.bucketize
    bincount = counting.bincount
    unique = counting.unique

    # Views
    reshape = views.reshape
    view = views.view
    reshape_as = view_as = views.reshape_as
    flatten = views.flatten
    unflatten = views.unflatten
    squeeze = views.squeeze
    unsqueeze = views.unsqueeze
    expand = broadcast_to = views.expand
    expand_as = views.expand_as
    permute = views.permute
    transpose = swapaxes = views.transpose
    t = views.t
    movedim = moveaxis = views.movedim
    flip = views.flip
    narrow = views.narrow
    select = views.select
    unbind = views.unbind
    split = views.split
    chunk = views.chunk
    tensor_split = views.tensor_split
    unfold = views.unfold
    pixel_shuffle = views.pixel_shuffle
    pixel_unshuffle = views.pixel_unshuffle
    __iter__ = views.iterate

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return views.reversed_axes(self)

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return views.transposed_matrices(self)

    # Joining, repeating and padding
    cat = staticmethod(joining.cat)
    stack = staticmethod(joining.stack)
    meshgrid = staticmethod(joining.meshgrid)
    roll = joining.roll
    repeat = joining.repeat
    tile = joining.tile
    repeat_interleave = joining.repeat_interleave
    pad = joining.pad

    # Diagonals
    tril = diagonals.tril
    triu = diagonals.triu
    diag = diagonals.diag
    diagonal = diagonals.diagonal
    trace = diagonals.trace
    diag_embed = diagonals.diag_embed

    # Indexing
    __getitem__ = indexing.getitem
    __setitem__ = scattering.refuse_setitem
    index_select = indexing.index_select
    gather = indexing.gather
    take = indexing.take
    take_along_dim = indexing.take_along_dim
    one_hot = indexing.one_hot
    nonzero = indexing.nonzero
    masked_select = indexing.masked_select
    scatter = scattering.scatter
    scatter_add = scattering.scatter_add
    scatter_reduce = scattering.scatter_reduce
    index_add = scattering.index_add
    index_copy = scattering.index_copy
    index_fill = scattering.index_fill
    index_put = scattering.index_put


Handle._tensor_class = Tensor
