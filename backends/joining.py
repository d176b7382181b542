"""Several generated functions as one file, since starting a compiler has a cost."""

from collections.abc import Mapping

from zyxc.backends.executable import Code


def joined(codes: Mapping[str, Code]) -> str:
    """Generated functions under the given names, after the definitions that they share."""
    support = dict.fromkeys(text for code in codes.values() for text in code.support or ())
    functions = (code.source.replace(code.symbol, name, 1) for name, code in codes.items())
    return "\n".join([*support, *functions])
