"""Prepares and checks `octavo.moe`, and on request a bf16 layer on `torch._grouped_mm`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bench.cases import MoeCase
from octavo._bench.operands import random_experts, values
from octavo._bench.result import Entries, Result, admit, check_rows, sample_rows
from octavo._bench.schemes import SCHEMES, Scheme
from octavo._bench.stored import random_stored
from octavo._bench.timing import Call
from octavo._quantize import QuantizedTensor
from octavo._weight import Weight

Combine = Callable[[Tensor, Tensor, Tensor], Tensor]

# Against fp32 on the same weights. Octavo quantises the activations twice, and the gate and the up
# projection each pass on the first error of 2.6%.
FP8_TOLERANCE = 6e-2
BF16_TOLERANCE = 1e-2
ROUTINGS = 16  # So many that the number of active experts averages out.
CHECKED_TOKENS = 8


class Experts(NamedTuple):
    stack: Weight | QuantizedTensor
    values: Callable[[int], Tensor]
    """One expert's, in fp32."""


def entries(case: MoeCase, result: Result, device: torch.device) -> Entries:
    scheme = SCHEMES[case.scheme]
    gate_up = _experts(scheme, case.experts, 2 * case.width, case.hidden, device)
    down = _experts(scheme, case.experts, case.hidden, case.width, device)
    x = torch.randn(case.tokens, case.hidden, dtype=torch.bfloat16, device=device) / 16
    weights = torch.rand(case.tokens, case.choices, device=device).softmax(1)
    routings = _routings(case, device)
    tokens = sample_rows(case.tokens, CHECKED_TOKENS)
    expected = _formula(x[tokens], routings[0][tokens], weights[tokens], gate_up, down)

    def prepare(layer: Callable[[Tensor], Tensor], tolerance: float) -> Sequence[Call]:
        check_rows(layer(routings[0])[tokens], expected, tolerance)
        return [partial(layer, ids) for ids in routings]

    def layer(ids: Tensor) -> Tensor:
        inputs = scheme.inputs if scheme.is_four_bit else None
        return octavo.moe(x, ids, weights, gate_up.stack, down.stack, input_format=inputs)

    layers: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
        "octavo": (layer, BF16_TOLERANCE if scheme.inputs == "none" else FP8_TOLERANCE)
    }
    if case.beside_bf16:
        stacks = (octavo.dequantize(each.stack, x.dtype) for each in (gate_up, down))
        bf16 = _Bf16Layer(x, weights, *stacks)
        layers["torch_bf16+bag"] = partial(bf16, _combine_by_bag), BF16_TOLERANCE
        layers["torch_bf16+bmm"] = partial(bf16, _combine_by_bmm), BF16_TOLERANCE
    return admit(result, {name: partial(prepare, *each) for name, each in layers.items()})


@lru_cache(maxsize=2)
def _experts(scheme: Scheme, count: int, n: int, k: int, device: torch.device) -> Experts:
    """The last two are kept, to serve other token counts."""
    if not scheme.is_four_bit:
        stack = random_experts(count, n, k, device)
        return Experts(stack, partial(values, stack))
    tall = random_stored(scheme, count * n, k, device)
    codes, scales = (each.unflatten(0, (count, n)) for each in (tall.codes, tall.scales))
    return Experts(
        replace(tall, codes=codes, scales=scales).weight(),
        lambda i: octavo.dequantize(replace(tall, codes=codes[i], scales=scales[i]).weight()),
    )


def _routings(case: MoeCase, device: torch.device) -> Sequence[Tensor]:
    """Each call chooses anew, and under skew favours other experts."""
    choices, experts = case.uniform_part
    ids = torch.rand(ROUTINGS, case.tokens, experts, device=device).topk(choices).indices
    ids = functional.pad(ids, (0, case.choices - choices), value=experts)
    shifts = torch.randint(case.experts, (ROUTINGS, 1, 1), device=device)
    return ((ids + shifts) % case.experts).unbind()


def _formula(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Experts, down: Experts) -> Tensor:
    out = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        rows = _gated(x[tokens].float() @ gate_up.values(expert).T) @ down.values(expert).T
        out.index_add_(0, tokens, rows * weights[tokens, choices, None])
    return out


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate) * up


class _Bf16Layer:
    def __init__(self, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> None:
        self._x, self._weights = x, weights.to(x.dtype)
        self._gate_up, self._down = gate_up.mT, down.mT
        self._experts = torch.arange(len(down), device=x.device)
        self._rows = torch.arange(weights.numel(), device=x.device)

    def __call__(self, combine: Combine, ids: Tensor) -> Tensor:
        in_order, order = ids.flatten().sort()
        ends = torch.searchsorted(in_order, self._experts, right=True, out_int32=True)
        hidden = torch._grouped_mm(self._x[order // ids.shape[1]], self._gate_up, ends)
        products = torch._grouped_mm(_gated(hidden), self._down, ends)
        rows = torch.empty_like(order).scatter_(0, order, self._rows).view_as(ids)
        return combine(products, rows, self._weights)


def _combine_by_bag(products: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(rows, products, mode="sum", per_sample_weights=weights)


def _combine_by_bmm(products: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights[:, None], products[rows]).squeeze(1)
