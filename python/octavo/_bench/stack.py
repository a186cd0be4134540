"""Prepares and checks a decode step of Llama-like layers, on `octavo.nn` and in bf16."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bench.cases import StackCase
from octavo._bench.result import Entries, Result, admit, check_rows
from octavo._bench.timing import Call
from octavo.nn._linear import linear_of

Layer = Sequence[Callable[[Tensor], Tensor]]

HEAD_SIZE = 128
# Against bf16 on the same weights, so what remains is the activations' quantisation.
TOLERANCES = {"fp8": 3.5e-2, "w4a8": 1.5e-2}


def entries(case: StackCase, result: Result, device: torch.device) -> Entries:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def quantized(n: int, k: int) -> octavo.QuantizedTensor | octavo.Int4Weight:
        weight = random(n, k) * k**-0.5
        if case.format == "fp8":
            return octavo.quantize(weight, (128, 128))
        return octavo.quantize_int4(weight, search=False)

    weights = [[quantized(*shape) for shape in case.shapes] for _ in range(case.layers)]
    ours = [[linear_of(each) for each in layer] for layer in weights]
    theirs = [
        [
            partial(functional.linear, weight=octavo.dequantize(each, torch.bfloat16))
            for each in layer
        ]
        for layer in weights
    ]
    inputs = [random(case.batch, k) for _, k in case.shapes]
    step: Callable[[Sequence[Layer]], object] = partial(_linears, inputs)
    if case.whole:
        caches = random(
            case.layers, 2, case.batch, case.hidden // 4 // HEAD_SIZE, case.cached_tokens, HEAD_SIZE
        )
        step = partial(_whole_step, inputs[0], caches)

    def prepare(layers: Sequence[Layer]) -> Sequence[Call]:
        for got, want in zip(_linears(inputs, layers), _linears(inputs, theirs), strict=True):
            check_rows(got, want.float(), TOLERANCES[case.format])
        step(layers)  # Libraries cannot start up during graph capture.
        return [partial(step, layers)]

    return admit(result, {"octavo": partial(prepare, ours), "torch_bf16": partial(prepare, theirs)})


def _linears(inputs: Sequence[Tensor], layers: Sequence[Layer]) -> list[Tensor]:
    return [linear(x) for layer in layers for linear, x in zip(layer, inputs, strict=True)]


def _whole_step(x: Tensor, caches: Tensor, layers: Sequence[Layer]) -> Tensor:
    """All but the linear layers is eager PyTorch. There is no rotary embedding."""
    batch, hidden = x.shape
    for (qkv, out, gate_up, down), cache in zip(layers, caches, strict=True):
        query, new = qkv(functional.rms_norm(x, [hidden])).split(hidden, -1)
        cache[..., -1, :] = new.view(batch, 2, -1, HEAD_SIZE).transpose(0, 1)
        # The four queries that share a head of the cache stand as its four tokens.
        attended = functional.scaled_dot_product_attention(
            query.view(batch, -1, 4, HEAD_SIZE), cache[0], cache[1]
        )
        x = x + out(attended.reshape(batch, hidden))
        gate, up = gate_up(functional.rms_norm(x, [hidden])).chunk(2, -1)
        x = x + down(functional.silu(gate) * up)
    return x
