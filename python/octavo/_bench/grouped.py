"""Prepares and checks the contenders of the grouped cases.

Octavo takes ragged rows. DeepGEMM gets them padded beforehand, in each of its two layouts.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import octavo
from octavo._bench.cases import GroupedCase
from octavo._bench.operands import random_experts, random_quantized, rotation, values
from octavo._bench.result import Entries, Result, admit, check_rows
from octavo._bench.timing import Call
from octavo._quantize import QuantizedTensor
from octavo._scales import column_major

# A function of the weights, and the rows of its result that belong to experts.
Contender = tuple[Callable[[QuantizedTensor], Tensor], Tensor | slice]


def entries(
    case: GroupedCase, result: Result, peers: Sequence[str], device: torch.device
) -> Entries:
    a = random_quantized(sum(case.counts), case.k, (1, 128), device)
    weights = rotation(random_experts(len(case.counts), case.n, case.k, device))
    offsets = torch.tensor(list(accumulate(case.counts)), dtype=torch.int32, device=device)
    result.plan = octavo.explain_grouped_matmul(a, weights[0], offsets=offsets)
    groups = enumerate(values(a).split(list(case.counts)))
    expected = torch.cat([rows @ values(weights[0], e).T for e, rows in groups if len(rows)])

    def prepare(make: Callable[[], Contender]) -> Sequence[Call]:
        multiply, rows = make()
        check_rows(multiply(weights[0]).flatten(0, -2)[rows], expected)
        return [partial(multiply, b) for b in weights]

    makers: dict[str, Callable[[], Contender]] = {
        "octavo": lambda: (partial(octavo.grouped_matmul, a, offsets=offsets), slice(None))
    }
    if "deepgemm" in peers:
        makers["deepgemm+contiguous"] = partial(_deepgemm_contiguous, case, a)
        makers["deepgemm+masked"] = partial(_deepgemm_masked, case, a)
    return admit(result, {name: partial(prepare, make) for name, make in makers.items()})


def _spread(
    case: GroupedCase, a: QuantizedTensor, shares: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales with each expert's rows padded to its share, and where the rows went."""
    starts = accumulate(shares, initial=0)
    places = [
        start + row
        for start, count in zip(starts, case.counts, strict=False)
        for row in range(count)
    ]
    rows = torch.tensor(places, device=a.device)
    codes, scales = (
        part.new_zeros(sum(shares), part.shape[1]).index_copy_(0, rows, part)
        for part in (a.codes.view(torch.uint8), a.scales)
    )
    return codes.view(a.codes.dtype), scales, rows


def _deepgemm(
    name: str, case: GroupedCase, codes: Tensor, scales: Tensor, *groups: object
) -> Callable[[QuantizedTensor], Tensor]:
    deep_gemm = importlib.import_module("deep_gemm")
    a = (codes, column_major(scales, padding=4))

    def multiply(b: QuantizedTensor) -> Tensor:
        out = codes.new_empty(*codes.shape[:-1], case.n, dtype=torch.bfloat16)
        deep_gemm.set_pdl(True)
        getattr(deep_gemm, name)(a, (b.codes, b.scales), out, *groups)
        return out

    return multiply


def _deepgemm_contiguous(case: GroupedCase, a: QuantizedTensor) -> Contender:
    codes, scales, rows = _spread(case, a, [math.ceil(count / 128) * 128 for count in case.counts])
    ids = torch.full((len(codes),), -1, dtype=torch.int32, device=a.device)
    ids[rows] = torch.repeat_interleave(torch.tensor(case.counts, device=a.device)).int()
    return _deepgemm("m_grouped_fp8_gemm_nt_contiguous", case, codes, scales, ids), rows


def _deepgemm_masked(case: GroupedCase, a: QuantizedTensor) -> Contender:
    experts, capacity = len(case.counts), math.ceil(max(case.counts) / 128) * 128
    codes, scales, rows = _spread(case, a, [capacity] * experts)
    codes, scales = (part.unflatten(0, (experts, capacity)) for part in (codes, scales))
    counts = torch.tensor(case.counts, dtype=torch.int32, device=a.device)
    mean = math.ceil(sum(case.counts) / experts)
    return _deepgemm("fp8_m_grouped_gemm_nt_masked", case, codes, scales, counts, mean), rows
