"""Compare ops with eager PyTorch on the samples of PyTorch's own tests.

python -m tests.pytorch.survey                       every op, two samples each
python -m tests.pytorch.survey --ops 30 --seed 1     a seeded part
python -m tests.pytorch.survey add var --samples 20  some ops by name
"""

import argparse
import collections
import random
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.pytorch.harness import compiled, outcome
from zyxc import ZyxcWarning
from zyxc.pytorch.nodes import order_of

# Their results are not defined, or their samples reseed the generator.
_UNDEFINED = re.compile(r"empty|resize|jiterator|_lowrank")


def _as_function(op, sample):
    """The op as a function of the sample's tensors alone, and those tensors."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    constants = [None if at in places else leaf for at, leaf in enumerate(leaves)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = [given.get(at, constant) for at, constant in enumerate(constants)]
        arguments, options = tree_unflatten(filled, structure)
        return op(*arguments, **options)

    return torch._dynamo.allow_in_graph(function), [leaves[at] for at in places]


def _channels_last(x):
    """`x` with its second axis innermost. A matrix becomes column-major."""
    if x.layout is not torch.strided or x.ndim < 2:
        return x
    inner = 1 if x.ndim > 2 else 0
    moved = x.detach().movedim(inner, -1).contiguous().movedim(-1, inner)
    return moved.requires_grad_(x.requires_grad)


def _layouts(results):
    return [order_of(each) for each in results if each.layout is torch.strided and each.numel()]


def _verdict(op, sample, tolerance, channels_last):
    function, tensors = _as_function(op.op, sample)
    tensors = list(map(_channels_last, tensors)) if channels_last else tensors
    torch.compiler.reset()
    try:
        expected = outcome(function, tensors)
    except Exception:
        return "untraceable", ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ZyxcWarning)
        try:
            found = outcome(compiled(lambda *xs: function(*xs)), tensors)
            torch.testing.assert_close(
                found, expected, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        except Exception as error:
            is_ours = _pytorch_can(function, tensors, expected, tolerance)
            return "WRONG" if is_ours else "untraceable", " ".join(str(error).split())[:300]
    if (ours := _layouts(found[0])) != (eagers := _layouts(expected[0])):
        return "WRONG", f"the axes lie in the order {ours}, not {eagers}"
    fallbacks = [str(each.message) for each in caught if each.category is ZyxcWarning]
    if fallbacks:
        return "in PyTorch", fallbacks[0].partition(": ")[2].partition(". The rest")[0]
    return "compiled", ""


def _pytorch_can(function, tensors, expected, tolerance):
    """Whether the sample survives Dynamo and AOTAutograd with no compiler behind them."""
    torch.compiler.reset()
    try:
        traced = torch.compile(lambda *xs: function(*xs), backend="aot_eager", fullgraph=True)
        found = outcome(traced, tensors)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="OP")
    parser.add_argument("--ops", type=int, help="how many ops to draw (default: all)")
    parser.add_argument("--samples", type=int, default=2, help="for each op (default: 2)")
    parser.add_argument("--skip", metavar="REGEX", help="leave out the ops whose names match")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--channels-last", action="store_true", help="permute the inputs' memory")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dtype, draw = getattr(torch, options.dtype), random.Random(options.seed)
    tolerance = 5e-2 if dtype.itemsize == 2 else 1e-3
    ops = [op for op in op_db if op.supports_dtype(dtype, "cpu") and not _UNDEFINED.search(op.name)]
    ops = [op for op in ops if op.name in options.names or not options.names]
    ops = [op for op in ops if not (options.skip and re.search(options.skip, op.name))]
    counts = collections.Counter()
    warnings.simplefilter("ignore")
    for op in draw.sample(ops, options.ops) if options.ops else ops:
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
        for sample in draw.sample(samples, min(options.samples, len(samples))):
            verdict, detail = _verdict(op, sample, tolerance, options.channels_last)
            counts[verdict] += 1
            if verdict in ("WRONG", "in PyTorch"):
                shown = sample.summary() if verdict == "WRONG" else ""
                print(f"{verdict}: {op.full_name}: {detail} {shown}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
