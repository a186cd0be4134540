"""Octavo and its peers, each reduced to a function of the one operand that rotates.

A peer's own preparation, such as transposing scales, is done beforehand and is not timed.
"""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo import _native
from octavo._quantize import QuantizedTensor
from octavo._scales import column_major

Quantizer = Callable[[Tensor, int], tuple[Tensor, Tensor]]
Product = Callable[[], Tensor]
Matmul = Callable[[QuantizedTensor, QuantizedTensor], Product]

MODULES = {
    "cublaslt": "torch",
    "deepgemm": "deep_gemm",
    "flaggems": "flag_gems",
    "humming": "humming",
}
# The others need sm90.
SM80_PEERS = ("flaggems", "octavo_channel", "qserve", "torch_bf16", "vllm_marlin")
# These do another job, and are no peers. They show how fast the card runs at the moment.
ANCHOR = "cublaslt_per_tensor"
BF16 = "cublas_bf16"


def installed_peers() -> list[str]:
    return [peer for peer, module in MODULES.items() if importlib.util.find_spec(module)]


def competes(peer: str, device: torch.device) -> bool:
    """The sm80 back end is measured against what else runs on such a GPU."""
    on_sm80 = device.type == "cuda" and _native.ops.backend(device.index or 0) == "sm80"
    return peer in SM80_PEERS or not on_sm80


def peer_of(contender: str) -> str:
    """A peer may enter several variants, named `peer+variant`. Its best one counts."""
    return contender.partition("+")[0]


def quantizers(peers: Sequence[str]) -> dict[str, Quantizer]:
    entries: dict[str, Quantizer] = {"octavo": octavo.compat.act_quant}
    if "flaggems" in peers:
        entries["flaggems"] = _flaggems_quantize
    return entries


def matmuls(peers: Sequence[str], constant_weights: bool) -> dict[str, Matmul]:
    entries: dict[str, Matmul] = {
        "octavo": lambda a, b: partial(octavo.matmul, a, b, constant_weights=constant_weights),
        "cublaslt": _cublaslt,
        "deepgemm": partial(_deepgemm, overlap=False),
        "deepgemm+pdl": partial(_deepgemm, overlap=True),
        "flaggems": _flaggems_matmul,
    }
    return {name: each for name, each in entries.items() if peer_of(name) in ("octavo", *peers)}


def anchor(a: QuantizedTensor, b: QuantizedTensor) -> Product:
    kind = functional.ScalingType.TensorWise
    one = torch.ones((), device=a.device)
    return partial(functional.scaled_mm, a.codes, b.codes.t(), one, kind, one, kind)


def _cublaslt(a: QuantizedTensor, b: QuantizedTensor) -> Product:
    return partial(
        functional.scaled_mm,
        a.codes,
        b.codes.t(),
        column_major(a.scales, padding=1),
        functional.ScalingType.BlockWise1x128,
        b.scales.t(),
        functional.ScalingType.BlockWise128x128,
    )


def _deepgemm(a: QuantizedTensor, b: QuantizedTensor, overlap: bool) -> Product:
    deep_gemm = importlib.import_module("deep_gemm")
    m, n = a.shape[0], b.shape[0]
    scales = column_major(a.scales, padding=4)

    def product() -> Tensor:
        out = torch.empty(m, n, dtype=torch.bfloat16, device=a.device)
        deep_gemm.set_pdl(overlap)
        deep_gemm.fp8_gemm_nt((a.codes, scales), (b.codes, b.scales), out)
        return out

    return product


def _flaggems_quantize(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    codes, scales = importlib.import_module("flag_gems").act_quant_triton(x, block)
    return codes, scales


def _flaggems_matmul(a: QuantizedTensor, b: QuantizedTensor) -> Product:
    kernel = importlib.import_module("flag_gems").w8a8_block_fp8_matmul
    return partial(kernel, a.codes, b.codes, a.scales, b.scales, list(b.block), torch.bfloat16)
