"""Prepares and checks the contenders of the quantiser and dense matmul cases."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch

import octavo
from octavo._bench import contenders
from octavo._bench.cases import DenseCase
from octavo._bench.operands import fp8_formula, random_quantized, rotation, values
from octavo._bench.result import Entries, Result, WrongResultError, admit, check_rows, sample_rows
from octavo._bench.timing import Call, rotation_length

CHECKED_VALUES = 1 << 26  # Of a quantiser's input: the fp32 formula on all of it would be huge.


@lru_cache(maxsize=1)
def _weights(n: int, k: int, block: int, device: torch.device) -> list[octavo.QuantizedTensor]:
    return rotation(random_quantized(n, k, (block, block), device))


def matmul_entries(
    case: DenseCase, result: Result, peers: Sequence[str], device: torch.device, anchored: bool
) -> Entries:
    a = random_quantized(case.m, case.k, (1, case.block), device)
    weights = _weights(case.n, case.k, case.block, device)
    result.plan = octavo.explain_matmul(a, weights[0])
    rows = sample_rows(case.m)
    expected = values(a)[rows] @ values(weights[0]).T

    def prepare(matmul: contenders.Matmul) -> Sequence[Call]:
        calls = [matmul(a, b) for b in weights]
        check_rows(calls[0]()[rows], expected)
        return calls

    matmuls = contenders.matmuls(peers, case.constant_weights)
    entries = admit(result, {name: partial(prepare, each) for name, each in matmuls.items()})
    if anchored:
        entries[contenders.ANCHOR] = [contenders.anchor(a, b) for b in weights]
        entries[contenders.ANCHOR][0]()  # cuBLAS cannot start up during graph capture.
    return entries


def quantize_entries(
    case: DenseCase, result: Result, peers: Sequence[str], device: torch.device
) -> Entries:
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=device)
    inputs = [x.clone() for _ in range(rotation_length(2 * x.numel()))]
    rows = slice(-(CHECKED_VALUES // case.k), None)
    codes, scales = fp8_formula(x[rows], case.block)

    def prepare(name: str, quantize: contenders.Quantizer) -> Sequence[Call]:
        got_codes, got_scales = quantize(x, case.block)
        steps = (got_codes[rows].view(torch.uint8).int() - codes.view(torch.uint8).int()).abs()
        allowed = 0 if name == "octavo" else 1  # Peers may divide approximately.
        if steps.max() > allowed or not torch.equal(got_scales[rows], scales):
            raise WrongResultError("codes or scales differ from the formula")
        return [partial(quantize, each, case.block) for each in inputs]

    quantizers = contenders.quantizers(peers)
    return admit(result, {name: partial(prepare, name, each) for name, each in quantizers.items()})
