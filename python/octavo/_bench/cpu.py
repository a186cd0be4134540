"""Prepares and checks the CPU cases. Their peers are PyTorch's own operators."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

import octavo
from octavo._bench.cases import CpuCase
from octavo._bench.operands import fp8_formula, rotation
from octavo._bench.result import Entries, Result, WrongResultError, admit, check_rows
from octavo._bench.timing import ROTATION_BYTES, Call


def entries(case: CpuCase, result: Result) -> Entries:
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16)
    return _layer_entries(case, result, x) if case.n else _quantize_entries(case, result, x)


def _layer_entries(case: CpuCase, result: Result, x: Tensor) -> Entries:
    plain = torch.randn(case.n, case.k) * 0.02
    a: octavo.QuantizedTensor | octavo.Int8Rows
    weight: octavo.QuantizedTensor | octavo.Int4Weight
    if case.format == "fp8":
        a, weight = octavo.quantize(x), octavo.quantize(plain, (128, 128))
    else:
        a, weight = octavo.quantize_int8(x), octavo.quantize_int4(plain, search=False)
    result.plan = octavo.explain_matmul(a, weight)
    expected = linear(octavo.dequantize(a), octavo.dequantize(weight))

    def ours() -> Sequence[Call]:
        calls = [partial(octavo.linear, x, each) for each in rotation(weight, _beyond_cache())]
        check_rows(calls[0](), expected)
        return calls

    def theirs(dtype: torch.dtype) -> Sequence[Call]:
        return [
            partial(linear, x.to(dtype), each)
            for each in rotation(plain.to(dtype), _beyond_cache())
        ]

    peers = {"torch_bf16": theirs(torch.bfloat16), "torch_fp32": theirs(torch.float32)}
    return admit(result, {"octavo": ours}) | peers


def _beyond_cache() -> int:
    """Three times the last cache, where the system says how large that is."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return max(ROTATION_BYTES, 3 * 1024 * int(size.strip().removesuffix("K")))
    except (OSError, ValueError):
        return ROTATION_BYTES


def _int8_formula(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.float()
    scales = values.abs().amax(1, keepdim=True).clamp_min(1e-4) / 127
    return (values / scales).round().clamp(-127, 127).to(torch.int8), scales


def _quantize_entries(case: CpuCase, result: Result, x: Tensor) -> Entries:
    quantize: Callable[[Tensor], octavo.QuantizedTensor | octavo.Int8Rows]
    formula: Callable[[Tensor], tuple[Tensor, Tensor]]
    if case.format == "fp8":
        quantize, formula = octavo.quantize, fp8_formula
    else:
        quantize, formula = octavo.quantize_int8, _int8_formula
    inputs = rotation(x, _beyond_cache())

    def ours() -> Sequence[Call]:
        got, (codes, scales) = quantize(x), formula(x)
        same_codes = torch.equal(got.codes.view(torch.uint8), codes.view(torch.uint8))
        if not (same_codes and torch.equal(got.scales.flatten(), scales.flatten())):
            raise WrongResultError("codes or scales differ from the formula")
        return [partial(quantize, each) for each in inputs]

    return admit(result, {"octavo": ours}) | {
        "torch_eager": [partial(formula, each) for each in inputs]
    }
