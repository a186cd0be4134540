"""Prepares and checks the contenders of the `linear` cases, which all start from bf16 inputs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bench import contenders, humming
from octavo._bench.cases import LinearCase
from octavo._bench.operands import bf16_weights, quantized_inputs, random_weights, weight_values
from octavo._bench.result import Entries, Result, admit, check_rows, row_error, sample_rows
from octavo._bench.schemes import SCHEMES, Scheme
from octavo._bench.timing import Call

# Makes a contender's calls, one for each copy of a scheme's weights.
Contender = Callable[[Tensor, int, Scheme], Sequence[contenders.Product]]

TOLERANCE = 6e-3  # Up to 4e-3 from weights rounded to bf16, and then the result's own rounding.
PEER_TOLERANCE = 3e-2  # cuBLAS may keep a whole FP8 sum in 14 bits, or add split sums in bf16.


def entries(
    case: LinearCase, result: Result, peers: Sequence[str], device: torch.device
) -> Entries:
    scheme = SCHEMES[case.scheme]
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=device)
    weight = random_weights(scheme, case.n, case.k, device)[0]
    result.plan = octavo.explain_matmul(x, weight, input_format=scheme.inputs)

    # cuBLAS stands in as the peer for 8-bit weights whose inputs must stay as they are.
    bf16 = "torch_bf16" if scheme.inputs == "none" and not scheme.is_four_bit else contenders.BF16
    entrants: dict[str, tuple[Contender, Scheme]] = {
        "octavo": (_octavo, scheme),
        bf16: (_cublas_bf16, scheme),
    }
    if case.rival:
        entrants[f"octavo_{case.rival}"] = _octavo, SCHEMES[case.rival]
    if "cublaslt" in peers and case.scheme == "channel":
        entrants["cublaslt"] = _cublaslt_by_rows, scheme
    if "humming" in peers and scheme.is_four_bit:
        name = "humming" if scheme.inputs == "none" else "humming_without_quantiser"
        entrants[name] = humming.products, scheme
    return admit(
        result, {name: partial(_checked, x, case.n, *each) for name, each in entrants.items()}
    )


def _checked(x: Tensor, n: int, contender: Contender, scheme: Scheme) -> Sequence[Call]:
    calls = contender(x, n, scheme)
    rows = sample_rows(len(x))
    weight = weight_values(scheme, n, x.shape[1], x.device)
    # An 8-bit input format only permits quantising, so either product is right.
    inputs = [x[rows].float()]
    if scheme.inputs != "none":
        inputs.append(octavo.dequantize(quantized_inputs(x[rows], scheme)))
    got = calls[0]()[rows]
    nearest = min((each @ weight.T for each in inputs), key=partial(row_error, got))
    check_rows(got, nearest, TOLERANCE if contender is _octavo else PEER_TOLERANCE)
    return calls


def _octavo(x: Tensor, n: int, scheme: Scheme) -> Sequence[contenders.Product]:
    weights = random_weights(scheme, n, x.shape[1], x.device)
    return [partial(octavo.linear, x, each, input_format=scheme.inputs) for each in weights]


def _cublas_bf16(x: Tensor, n: int, scheme: Scheme) -> Sequence[contenders.Product]:
    weights = bf16_weights(scheme, n, x.shape[1], x.device)
    return [partial(functional.linear, x, each) for each in weights]


def _cublaslt_by_rows(x: Tensor, n: int, scheme: Scheme) -> Sequence[contenders.Product]:
    """PyTorch's FP8 matmul. It has no quantiser, and so borrows Octavo's."""

    def product(codes: Tensor, scales: Tensor) -> Tensor:
        a = octavo.quantize(x, None)
        return torch._scaled_mm(
            a.codes, codes, a.scales, scales, out_dtype=x.dtype, use_fast_accum=True
        )

    weights = random_weights(scheme, n, x.shape[1], x.device)
    return [
        partial(product, each.codes.T, each.scales.view(1, n))
        for each in weights
        if isinstance(each, octavo.Weight)
    ]
