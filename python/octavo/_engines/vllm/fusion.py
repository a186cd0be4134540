"""A pass of vLLM's compiler, which gives Octavo the norm before an FP8 linear layer.

One kernel then adds the residual, normalises and quantises. It admits the matmul as it starts, so
the weights stream while it runs. After one of Inductor's kernels they would wait for it to end.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import vllm.ir.ops  # noqa: F401  It registers the norms.
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from octavo._native import FORMATS, ops
from octavo._operands import INPUT_FORMATS

_ADD = torch.ops.aten.add.Tensor
_VIEWS = torch.ops.aten.reshape.default, torch.ops.aten.view.default
_NORM = torch.ops.vllm_ir.rms_norm.default
_ADDING_NORM = torch.ops.vllm_ir.fused_add_rms_norm.default
_QUANTIZER = {"floor": 1e-4, "power_of_two": False, "column_major": False}  # As `linear` has it.
_LEAST_BLOCK = 128


class NormFusion(InductorPass):  # type: ignore[misc]
    def __call__(self, graph: Graph) -> None:
        """vLLM sorts the nodes afterwards, and drops those that nothing uses."""
        for linear in graph.find_nodes(op="call_function", target=ops.linear.default):
            if _wants_fp8(linear) and (norm := _Norm.making(linear.args[0])):
                with graph.inserting_before(linear):
                    _fuse(graph, norm, linear)


@dataclass(frozen=True)
class _Norm:
    terms: list[Node]  # What it adds up and normalises, in the order in which they were made.
    sums: list[Node]  # Those that stand for that sum elsewhere.
    weight: Node
    epsilon: float

    @staticmethod
    def making(result: Any) -> "_Norm | None":
        """The norm of which this is the result, if nothing else reads that."""
        while result.target in _VIEWS and len(result.users) == 1 and _keeps_rows(result):
            result = result.args[0]
        node = result.args[0] if _is_item(result, 0) else result
        if len(result.users) > 1 or node.target not in (_NORM, _ADDING_NORM):
            return None
        named = _arguments(node)
        x, weight = named["x"], named["weight"]
        terms, sums = [x], []
        if node.target is _ADDING_NORM:
            terms, sums = [x, named["x_residual"]], [y for y in node.users if _is_item(y, 1)]
        elif x.target is _ADD and not x.kwargs and all(_is_like(each, x) for each in x.args):
            terms, sums = [*x.args], [x]
        is_plain = weight is not None and named["variance_size"] is None
        if is_plain and all(_value(each).dtype == _value(x).dtype for each in (weight, *terms)):
            return _Norm(sorted(terms), sums, weight, named["epsilon"])
        return None


def _wants_fp8(linear: Node) -> bool:
    """With narrow blocks, or without the sm90 kernels, 16-bit inputs are often the faster."""
    named, device = _arguments(linear), _value(linear).device
    return bool(
        named["weight_format"] == FORMATS["fp8"]
        and named["input_format"] == INPUT_FORMATS.index("fp8")
        and named["weight_block_cols"] >= _LEAST_BLOCK
        and (device.type == "cpu" or ops.backend(device.index) == "sm90")
    )


def _fuse(graph: Graph, norm: _Norm, linear: Node) -> None:
    named = _arguments(linear)
    x, width = named.pop("x"), named["weight_block_cols"]
    # The sum overwrites the later term, which is seldom needed again. If it is, Inductor copies it.
    first, residual = [*norm.terms, None][:2]
    results = _call(
        graph, auto_functionalized, ops.rms_norm_quantize.default, x=first, weight=norm.weight,
        residual=residual, epsilon=norm.epsilon, block_cols=width, **_QUANTIZER,
    )  # fmt: skip
    codes, scales = (_call(graph, operator.getitem, results, i) for i in range(2))
    for each in norm.sums:
        each.replace_all_uses_with(_call(graph, operator.getitem, results, 2))
    weight = [value for name, value in named.items() if name.startswith("weight")]
    product = _call(
        graph, ops.matmul.default, codes, scales, None, 1, width, *weight, _value(linear).dtype,
        named["bias"], named["batch_invariant"], named["max_sms"],
        True,  # Constant weights: the quantiser admits it only once all earlier work has ended.
    )  # fmt: skip
    if x.target in _VIEWS:
        product = _call(graph, x.target, product, [*x.args[1][:-1], _value(linear).shape[-1]])
    linear.replace_all_uses_with(product)
    graph.erase_node(linear)


def _call(graph: Graph, target: Any, *arguments: Any, **options: Any) -> Node:
    node = graph.call_function(target, arguments, options)
    values, named = map_arg((node.args, node.kwargs), _value)
    node.meta["val"] = target(*values, **named)
    return node


def _arguments(node: Any) -> dict[str, Any]:
    """By name, with the defaults of those that were left out."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def _value(node: Any) -> Any:
    return node.meta["val"]


def _is_item(node: Node, index: int) -> bool:
    return node.target is operator.getitem and bool(node.args[1] == index)


def _is_like(term: object, total: Node) -> bool:
    return isinstance(term, Node) and _always_equal(_value(term).shape, _value(total).shape)


def _keeps_rows(view: Any) -> bool:
    return _always_equal(_value(view).shape[-1], _value(view.args[0]).shape[-1])


def _always_equal(first: Any, second: Any) -> bool:
    """It adds no guard, as vLLM drops them."""
    return bool(statically_known_true(sym_eq(first, second)))
