"""Random INT4, MXFP4 and NVFP4 weights as checkpoints store them, for Octavo and its peers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import octavo
from octavo._bench.schemes import Scheme


@dataclass(frozen=True)
class Stored:
    scheme: Scheme
    codes: Tensor
    """uint8 `[N, K / 2]`, with even columns in the low nibbles."""
    scales: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None

    def weight(self) -> octavo.Weight:
        return octavo.Weight(
            self.scheme.weights,
            self.codes,
            self.scales,
            self.scheme.block_cols,
            zeros=self.zeros,
            global_scale=self.global_scale,
        )


def random_stored(scheme: Scheme, n: int, k: int, device: torch.device) -> Stored:
    """The same at every call, so that no contender has to keep them for another."""
    source = torch.Generator(device).manual_seed(0)
    groups = (n, math.ceil(k / scheme.block(k)[1]))

    def integers(end: int, shape: tuple[int, int]) -> Tensor:
        return torch.randint(end, shape, generator=source, dtype=torch.uint8, device=device)

    codes = integers(256, (n, math.ceil(k / 2)))
    if scheme.weights == "mxfp4":
        return Stored(scheme, codes, (integers(3, groups) + 119).view(torch.float8_e8m0fnu))
    factors = torch.rand(groups, generator=source, device=device) + 0.5
    if scheme.weights == "nvfp4":
        global_scale = torch.full((1,), 3e-5, device=device)
        return Stored(scheme, codes, (factors * 256).to(torch.float8_e4m3fn), None, global_scale)
    zeros = integers(16, groups) if scheme.has_zeros else None
    return Stored(scheme, codes, (factors / 256).bfloat16(), zeros)
