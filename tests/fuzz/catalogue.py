"""Every op that a program may use, by name."""

from tests.fuzz import idioms, primitives, subprograms

OPS = {
    name: function
    for module in (primitives, idioms, subprograms)
    for name, function in vars(module).items()
    if hasattr(function, "weight")
}
