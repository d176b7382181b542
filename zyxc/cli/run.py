"""`zyxc run`: one call of an ONNX model, on arrays from files."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import zyxc
from zyxc.cli import display
from zyxc.cli.checks import Math
from zyxc.cli.feeds import Feeds, Inputs
from zyxc.errors import ZyxcError
from zyxc.files import saving
from zyxc.graph.dtypes import DType
from zyxc.graph.node import type_text
from zyxc.tensor.tensor import Tensor

_MOST_SHOWN = 100  # elements of an output; of more, only the first and last few


def run(
    path: Annotated[Path, Argument(metavar="MODEL.onnx", help="The model.")],
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the outputs to an .npz file, or the only one to an .npy file.",
        ),
    ] = None,
    device: Annotated[str | None, Option(help="Where to run.", show_default="ZYXC_BACKEND")] = None,
    tune: Annotated[float, Option(metavar="SECONDS", help="Time to search for a plan.")] = 0,
    math: Math = None,
) -> None:
    """Run an ONNX model once, and show or save its outputs."""
    model = zyxc.onnx.load(path, device=device, tune=tune, math=math)
    if output:
        _check(output, is_single=len(model.outputs) == 1 and not model.outputs[0].is_sequence)
    try:
        results = model.forward(**Feeds(inputs).given(model))
        tensors = dict(_named([port.name for port in model.outputs], results))
        # NumPy's files have no name for BF16.
        arrays = {
            n: (t.float() if t.dtype is DType.BF16 else t).numpy() for n, t in tensors.items()
        }
    except (IndexError, ValueError, ZeroDivisionError) as error:  # such as a token out of range
        raise ZyxcError(str(error)) from None
    for name, tensor in tensors.items():
        print(f"{display.printable(name)}: {type_text(tensor.shape, tensor.dtype)}")
        if not output:
            print(np.array2string(arrays[name], threshold=_MOST_SHOWN))
    if output:
        _write(output, arrays)
        print(f"Wrote {output}")


def _check(output: Path, *, is_single: bool) -> None:
    if output.suffix.lower() not in ((".npz", ".npy") if is_single else (".npz",)):
        raise ZyxcError(
            f"--output needs an .npz file, or an .npy file for one output; got {output}"
        )
    if not output.parent.is_dir():
        raise ZyxcError(f"--output names a file in {output.parent}, which is no folder")


def _named(names: list[str], values: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """A sequence's items are numbered, and an empty optional is left out."""
    for name, value in zip(names, values, strict=True):
        if isinstance(value, list):
            yield from ((f"{name}.{at}", item) for at, item in enumerate(value))
        elif value is not None:
            yield name, value


def _write(output: Path, arrays: dict[str, Any]) -> None:
    with saving(output) as temporary, temporary.open("wb") as file:
        if output.suffix.lower() == ".npy":
            np.save(file, *arrays.values())
            return
        # np.savez would take an output called "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
