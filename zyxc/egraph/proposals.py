"""The rules written in Python, because they take or make more nodes than a query can name."""

from collections.abc import Callable, Iterator, Sequence

from zyxc.egraph.merging import merged_products
from zyxc.egraph.summing import merged_sums
from zyxc.egraph.widening import products_widened_last
from zyxc.egraph.winograd import winograd_convolutions
from zyxc.graph.node import Node

# Each is given the traced nodes, and yields pairs that are equal.
PROPOSALS: dict[str, Callable[[Sequence[Node]], Iterator[tuple[Node, Node]]]] = {
    "merge-matmuls": merged_products,
    "merge-sums": merged_sums,
    "widen-last": products_widened_last,
    "winograd": winograd_convolutions,
}
