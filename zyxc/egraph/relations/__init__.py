"""The relations that rules consult and Python computes: arithmetic on axes, labels and bits.

Each function takes a relation's leading columns. It returns the remaining columns, True if there
are none, or a false value where the relation does not hold.
"""

from zyxc.egraph.relations import constants, labels, shapes
from zyxc.egraph.relations.table import COMPUTED, answer

__all__ = ["COMPUTED", "answer", "constants", "labels", "shapes"]
