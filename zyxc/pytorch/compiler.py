"""From the graph that Dynamo captured to a function, by way of AOTAutograd."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from zyxc.plan.patterns.snapshot import RegistrySnapshot
from zyxc.pytorch import freezing, nodes, sizes, symbols
from zyxc.pytorch.nodes import ORDER, example_of, is_planned, results_of
from zyxc.pytorch.ops.recurrent import keep_loops
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.passes import partial_results, recomputation, rewriting, saved_shapes, support
from zyxc.pytorch.passes.decompositions import decompositions
from zyxc.pytorch.passes.splitting import split
from zyxc.pytorch.random import bernoulli, draws
from zyxc.pytorch.segment import Segment


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: CompileOptions
) -> Callable[..., Any]:
    segment_for = functools.partial(Segment, options=options, expected=sizes.expectations(module))

    def finish(part: fx.GraphModule, _: Sequence[Any]) -> Any:
        draws.draw_ahead(part.graph)
        symbols.derive_sizes(part.graph)
        symbols.pass_counters_as_tensors(part.graph)
        part.graph.eliminate_dead_code()
        outer = split(part, segment_for)
        bernoulli.replace_draws(outer)
        return make_boxed_func(outer.forward)

    def infer(whole: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _prepare(whole.graph)
        partial_results.store_parts(whole.graph)
        if options.freezing:
            freezing.mark_weights(whole.graph)
        return finish(whole, inputs)

    backend = aot_autograd(
        fw_compiler=finish,
        inference_compiler=infer,
        partition_fn=_partition,
        decompositions=decompositions(),
    )
    draws.spell_out_bernoulli(module)
    with contextlib.ExitStack() as stack:
        # By default the backward is traced under the caller's autocast, even for layers that
        # turned it off. In eager PyTorch each gradient has the dtypes of its forward op.
        if functorch_config.backward_pass_autocast == "same_as_forward":
            stack.enter_context(functorch_config.patch(backward_pass_autocast="off"))
        if _has_lstm(module):  # With oneDNN, PyTorch would trace it as one call to that library.
            flags = {"enabled": False, "allow_tf32": None, "fp32_precision": None}
            stack.enter_context(torch.backends.mkldnn.flags(**flags))
        keep_loops(module)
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
    if RegistrySnapshot.current().patterns:
        recomputation.norm_statistics(joint.graph)
    recomputation.tiled_values(joint.graph, num_fwd_outputs)
    primals = list(map(example_of, joint.graph.find_nodes(op="placeholder")))
    cut = functools.partial(
        min_cut_rematerialization_partition, joint, inputs, num_fwd_outputs=num_fwd_outputs, **hints
    )
    # PyTorch would take two draws of one type for one. zyxc merges real repeats by itself.
    with functorch_config.patch(cse=False):
        forward, backward = cut()
        while draws.replay_repeated(joint.graph, forward.graph, backward.graph):
            forward, backward = cut()
    # An op that runs in PyTorch may rely on the strides that a saved tensor had in the trace.
    if is_supported:
        _lay_out_saved(forward.graph, backward.graph, num_fwd_outputs)
    _lay_out_gradients(backward.graph, primals)
    return forward, backward


def _lay_out_saved(forward: fx.Graph, backward: fx.Graph, visible_count: int) -> None:
    """Only the backward's plan reads a saved tensor, so it may lie as the kernels prefer."""
    results = results_of(forward)
    visible = {nodes.base_of(node) for node in results[:visible_count] if isinstance(node, fx.Node)}
    merged = saved_shapes.merged_axes(forward)
    received = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for position, node in enumerate(results[visible_count:], visible_count):
        if is_planned(base := nodes.base_of(node)) and base not in visible:
            _store(forward, position, None)
            if merged and node.name in received:
                saved_shapes.unflatten(results_of(forward)[position], received[node.name], merged)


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
