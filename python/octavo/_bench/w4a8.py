"""Prepares and checks the W4A8 cases. Their peers are recorded, and cuBLAS's bf16 runs beside."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn.functional import linear

import octavo
from octavo._bench import contenders
from octavo._bench.cases import W4A8Case
from octavo._bench.operands import random_weights, rotation
from octavo._bench.result import Entries, Result, admit, check_rows
from octavo._bench.schemes import SCHEMES
from octavo._bench.timing import Call


def entries(case: W4A8Case, result: Result, device: torch.device) -> Entries:
    a = octavo.quantize_int8(torch.randn(case.m, case.k, device=device), scale_dtype=torch.float16)
    weights = random_weights(SCHEMES["w4a8"], case.n, case.k, device)
    b = weights[0]
    result.plan = octavo.explain_matmul(a, b)
    x, weight = octavo.dequantize(a), octavo.dequantize(b)  # In plain PyTorch.
    expected = linear(x, weight)

    def prepare() -> Sequence[Call]:
        calls = [partial(octavo.matmul, a, each, out_dtype=torch.float16) for each in weights]
        check_rows(calls[0](), expected, tolerance=5e-4)  # One rounding to fp16.
        return calls

    x = x.bfloat16()
    bf16 = [partial(linear, x, each) for each in rotation(weight.bfloat16())]
    bf16[0]()  # cuBLAS cannot start up during graph capture.
    return admit(result, {"octavo": prepare}) | {contenders.BF16: bf16}
