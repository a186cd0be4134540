"""Prepares and checks the CPU cases. Their peers are PyTorch's own operators."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

import octavo
from octavo._bench.cases import CpuCase
from octavo._bench.contenders import Product
from octavo._bench.operands import fp8_formula, rotation
from octavo._bench.result import Entries, Result, WrongResultError, admit, check_rows
from octavo._bench.schemes import SCHEMES
from octavo._bench.stored import Stored, random_stored
from octavo._bench.timing import ROTATION_BYTES, Call
from octavo._four_bit.stored import split_nibbles


def entries(case: CpuCase, result: Result) -> Entries:
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16)
    if not case.n:
        return _quantize_entries(case, result, x)
    plain = torch.randn(case.n, case.k) * 0.02
    if case.format in ("fp8", "w4a8"):
        quantized = _quantized_input_entries(case, result, x, plain)
    else:
        quantized = _weight_only_entries(case, result, x)
    return quantized | {
        name: [
            partial(linear, x.to(dtype), each)
            for each in rotation(plain.to(dtype), _beyond_cache())
        ]
        for name, dtype in (("torch_bf16", torch.bfloat16), ("torch_fp32", torch.float32))
    }


def _checked(calls: Sequence[Product], expected: Tensor) -> Sequence[Call]:
    check_rows(calls[0](), expected)
    return calls


def _quantized_input_entries(case: CpuCase, result: Result, x: Tensor, plain: Tensor) -> Entries:
    a: octavo.QuantizedTensor | octavo.Int8Rows
    weight: octavo.QuantizedTensor | octavo.Int4Weight
    if case.format == "fp8":
        a, weight = octavo.quantize(x), octavo.quantize(plain, (128, 128))
    else:
        a, weight = octavo.quantize_int8(x), octavo.quantize_int4(plain, search=False)
    result.plan = octavo.explain_matmul(a, weight)
    expected = linear(octavo.dequantize(a), octavo.dequantize(weight))
    calls = [partial(octavo.linear, x, each) for each in rotation(weight, _beyond_cache())]
    return admit(result, {"octavo": partial(_checked, calls, expected)})


def _weight_only_entries(case: CpuCase, result: Result, x: Tensor) -> Entries:
    stored = random_stored(SCHEMES[f"{case.format}_bf16"], case.n, case.k, x.device)
    weight = stored.weight()
    result.plan = octavo.explain_matmul(x, weight)
    expected = linear(x.float(), octavo.dequantize(weight))
    calls = [partial(octavo.linear, x, each) for each in rotation(weight, _beyond_cache())]
    entrants = {"octavo": partial(_checked, calls, expected)}
    if case.format == "int4":
        entrants["torch_int4"] = partial(_checked, _torch_int4(x, stored), expected)
    return admit(result, entrants)


def _torch_int4(x: Tensor, stored: Stored) -> Sequence[Product]:
    """Its weights are `(code - 8) * scale + offset`."""
    codes = split_nibbles(stored.codes, x.shape[1])
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    scales = stored.scales.T
    groups = torch.stack([scales, torch.zeros_like(scales)], 2)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return [
        partial(multiply, x, each, stored.scheme.block_cols, groups.clone())
        for each in rotation(packed, _beyond_cache())
    ]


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
