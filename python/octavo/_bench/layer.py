"""Prepares and checks `octavo.moe`, and on request a bf16 layer on `torch._grouped_mm`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bench.cases import MoeCase
from octavo._bench.operands import random_experts, values
from octavo._bench.result import Entries, Result, admit, check_rows, sample_rows
from octavo._bench.timing import Call
from octavo._quantize import QuantizedTensor

Combine = Callable[[Tensor, Tensor, Tensor], Tensor]

# Against fp32 on the same weights. Octavo quantises the activations twice, and the gate and the up
# projection each pass on the first error of 2.6%.
FP8_TOLERANCE = 6e-2
BF16_TOLERANCE = 1e-2
ROUTINGS = 16  # So many that the number of active experts averages out.
CHECKED_TOKENS = 8


def entries(case: MoeCase, result: Result, device: torch.device) -> Entries:
    gate_up = random_experts(case.experts, 2 * case.width, case.hidden, device)
    down = random_experts(case.experts, case.hidden, case.width, device)
    x = torch.randn(case.tokens, case.hidden, dtype=torch.bfloat16, device=device) / 16
    weights = torch.rand(case.tokens, case.choices, device=device).softmax(1)
    # All experts are equally likely, and each call chooses anew.
    scores = torch.rand(ROUTINGS, case.tokens, case.experts, device=device)
    routings = scores.topk(case.choices).indices.unbind()
    tokens = sample_rows(case.tokens, CHECKED_TOKENS)
    expected = _formula(x[tokens], routings[0][tokens], weights[tokens], gate_up, down)

    def prepare(layer: Callable[[Tensor], Tensor], tolerance: float) -> Sequence[Call]:
        check_rows(layer(routings[0])[tokens], expected, tolerance)
        return [partial(layer, ids) for ids in routings]

    layers: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
        "octavo": (lambda ids: octavo.moe(x, ids, weights, gate_up, down), FP8_TOLERANCE)
    }
    if case.beside_bf16:
        stacks = (octavo.dequantize(each, x.dtype) for each in (gate_up, down))
        bf16 = _Bf16Layer(x, weights, *stacks)
        layers["torch_bf16+bag"] = partial(bf16, _combine_by_bag), BF16_TOLERANCE
        layers["torch_bf16+bmm"] = partial(bf16, _combine_by_bmm), BF16_TOLERANCE
    return admit(result, {name: partial(prepare, *each) for name, each in layers.items()})


def _formula(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: QuantizedTensor, down: QuantizedTensor
) -> Tensor:
    out = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        rows = _gated(x[tokens].float() @ values(gate_up, expert).T) @ values(down, expert).T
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
