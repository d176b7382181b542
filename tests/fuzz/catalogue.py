"""Every op that a program may use, by name."""

from tests.fuzz import idioms, primitives

OPS = {
    name: function
    for module in (primitives, idioms)
    for name, function in vars(module).items()
    if hasattr(function, "weight")
}
