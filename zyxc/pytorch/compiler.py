"""From the graph that Dynamo captured to a function, by way of AOTAutograd."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from zyxc.pytorch import draws, freezing, nodes, rewriting, support, symbols
from zyxc.pytorch.decompositions import decompositions
from zyxc.pytorch.nodes import ORDER, example_of, is_planned, results_of
from zyxc.pytorch.ops.attention import ATTENTION_BACKWARD
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.splitting import split


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: CompileOptions
) -> Callable[..., Any]:
    def finish(part: fx.GraphModule, _: Sequence[Any]) -> Any:
        draws.draw_ahead(part.graph)
        symbols.derive_sizes(part.graph)
        symbols.pass_counters_as_tensors(part.graph)
        part.graph.eliminate_dead_code()
        return make_boxed_func(split(part, options).forward)

    def infer(whole: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _prepare(whole.graph)
        if options.freezing:
            freezing.mark_weights(whole.graph)
        return finish(whole, inputs)

    backend = aot_autograd(
        fw_compiler=finish,
        inference_compiler=infer,
        partition_fn=_partition,
        decompositions=decompositions(),
    )
    with contextlib.ExitStack() as stack:
        if _has_lstm(module):  # With oneDNN, PyTorch would trace it as one call to that library.
            flags = {"enabled": False, "allow_tf32": None, "fp32_precision": None}
            stack.enter_context(torch.backends.mkldnn.flags(**flags))
        compiled: Callable[..., Any] = backend(module, example_inputs)
    return compiled


def _has_lstm(module: fx.GraphModule) -> bool:
    is_module = any(isinstance(each, torch.nn.LSTM) for each in module.modules())
    return is_module or bool(nodes.calls(module.graph, torch.lstm))


def _prepare(graph: fx.Graph) -> bool:
    """Mark and rewrite a whole graph. Returns whether every op is supported."""
    rewriting.drop_static_assertions(graph)
    rewriting.address_memory(graph)
    graph.eliminate_dead_code()
    unsupported = support.mark_planned_nodes(graph)
    support.report(unsupported)
    rewriting.drop_recomputed_operands(graph)
    rewriting.join_cross_entropy(graph)
    graph.eliminate_dead_code()
    return not unsupported


def _partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    is_supported = _prepare(joint.graph)
    primals = list(map(example_of, joint.graph.find_nodes(op="placeholder")))
    # PyTorch would take two draws of one form for one. zyxc merges real repeats by itself.
    with functorch_config.patch(cse=False):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **hints
        )
    # An op that runs in PyTorch may rely on the strides that a saved tensor had in the trace.
    if is_supported:
        _lay_out_saved(forward.graph, num_fwd_outputs, backward.graph)
    _lay_out_gradients(backward.graph, primals)
    return forward, backward


def _lay_out_saved(forward: fx.Graph, visible_count: int, backward: fx.Graph) -> None:
    """Only the backward's plan reads a saved tensor, so it may lie as the kernels prefer."""
    results = results_of(forward)
    visible = {nodes.base_of(node) for node in results[:visible_count] if isinstance(node, fx.Node)}
    # A pattern's operands are row-major.
    attended = {
        operand.name
        for node in nodes.calls(backward, ATTENTION_BACKWARD)
        for operand in node.all_input_nodes
    }
    for position, node in enumerate(results[visible_count:], visible_count):
        if is_planned(base := nodes.base_of(node)) and base not in visible:
            row_major = tuple(range(example_of(node).ndim))
            _store(forward, position, row_major if node.name in attended else None)


def _lay_out_gradients(backward: fx.Graph, primals: Sequence[Any]) -> None:
    """Autograd keeps a gradient without copying it only if it lies like its parameter."""
    for position, (node, primal) in enumerate(zip(results_of(backward), primals, strict=False)):
        if isinstance(node, fx.Node) and is_planned(node):
            fits = isinstance(primal, torch.Tensor) and primal.ndim == example_of(node).ndim
            _store(backward, position, nodes.order_of(primal if fits else example_of(node)))


def _store(graph: fx.Graph, position: int, order: tuple[int, ...] | None) -> None:
    """Give one result memory of its own, with its axes in `order`."""
    output, results = graph.output_node(), results_of(graph)
    node = results[position]
    results[position] = nodes.insert_planned(output, example_of(node), aten.clone.default, node)
    results[position].meta[ORDER] = order
    output.update_arg(0, tuple(results))
