"""Gathering all that a model needs and zyxc lacks, to say it in one message."""

from collections import Counter

from zyxc.errors import ZyxcError


class UnsupportedError(ZyxcError, NotImplementedError):
    """A valid model uses an op, attribute, element type or opset that zyxc lacks."""


class Refusals:
    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, what: str) -> None:
        self._counts[what] += 1

    def raise_any(self) -> None:
        if not self._counts:
            return
        items = (what if n == 1 else f"{what} ({n} times)" for what, n in self._counts.items())
        raise UnsupportedError(
            f"zyxc does not support {'; '.join(items)}. "
            "Export the model again without these; docs/onnx.md lists what is supported"
        )


def refuse(what: str | None) -> None:
    """Raise for what only a call's inputs show, if there is any."""
    if what:
        raise UnsupportedError(f"zyxc does not support {what}")
