"""The body that a device runs for a loop."""

from zyxc.graph.program import Control, Program
from zyxc.graph.transforms.indexed_scans import indexed_body


def bodies_of(control: Control, has_views: bool) -> tuple[Program, ...]:
    """A device that cannot move a buffer's view with each iteration indexes its sequences."""
    return control.bodies if has_views or control.kind != "scan" else (indexed_body(control),)
