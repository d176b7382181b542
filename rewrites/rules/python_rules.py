"""The rules written in Python, because they match or build more nodes than a query can name."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.merge_matmuls import merged_products
from zyxc.rewrites.rules.merge_sums import merged_sums
from zyxc.rewrites.rules.products.common_factor import factored_sums
from zyxc.rewrites.rules.products.one_hot import one_hot_products
from zyxc.rewrites.rules.products.select_first import selected_first
from zyxc.rewrites.rules.products.sum_first import (
    products_before_copies,
    products_first,
    sums_first,
)
from zyxc.rewrites.rules.widen_last import products_widened_last
from zyxc.rewrites.rules.winograd import winograd_convolutions


class PythonRule(NamedTuple):
    pairs: Callable[[Graph], Iterator[Pair]]
    is_fast: bool = False  # holds for reals but not floats, so it needs math="fast"


PYTHON_RULES = {
    "merge-matmuls": PythonRule(merged_products),
    "merge-sums": PythonRule(merged_sums),
    "widen-last": PythonRule(products_widened_last),
    "select-first": PythonRule(selected_first),
    "repeat-last": PythonRule(products_before_copies),
    "reassociate-matmul": PythonRule(products_first, is_fast=True),
    "sum-first": PythonRule(sums_first, is_fast=True),
    "one-hot-product": PythonRule(one_hot_products, is_fast=True),
    "common-factor": PythonRule(factored_sums, is_fast=True),
    "winograd": PythonRule(winograd_convolutions, is_fast=True),
}
