"""W4A8 operands, and their product in plain PyTorch."""

import math

import torch

import octavo


def plain_weights(n, k, device, *, per_channel=False, dtype=torch.float16):
    """Random valid weights that reach both ends of int8, as `pack_int4` takes them."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    scales = (torch.rand(n, device=device) * 0.02 + 0.001).to(dtype)
    if per_channel:
        return codes, torch.randint(16, (n,), device=device), scales, None
    steps = torch.randint(1, 17, (n, math.ceil(k / 128)), device=device)
    zero_points = torch.randint_like(steps, 16).clamp(15 - 127 // steps, 128 // steps)
    return codes, zero_points, scales, steps


def rounded(x):
    return x.float().double()


class Product:
    def __init__(self, m, n, k, device, *, per_channel=False, dtype=torch.float16, bias=False):
        self.plain = plain_weights(n, k, device, per_channel=per_channel, dtype=dtype)
        self.b = octavo.pack_int4(*self.plain)
        codes = torch.randint(-128, 128, (m, k), dtype=torch.int8, device=device)
        scales = (torch.rand(m, device=device) * 0.02 + 0.001).to(dtype)
        sums = torch.randn(m, device=device).to(dtype) if per_channel else None
        self.a = octavo.Int8Rows(codes, scales, sums)
        self.bias = torch.randn(n, device=device).to(dtype) if bias else None

    def expected(self, dtype):
        """fp64 holds each product of two fp32 values, so this rounds where the definition does."""
        codes, zero_points, scales, steps = self.plain
        weights = codes.double()
        bias = torch.tensor(-0.0) if self.bias is None else self.bias.double()
        if steps is None:
            zeros = (zero_points * scales.float()).to(scales.dtype).double()
            bias = rounded(bias - zeros * self.a.sums.double().reshape(-1, 1))
        else:
            groups = torch.arange(codes.shape[1], device=codes.device) // 128
            weights = (weights - zero_points[:, groups]) * steps[:, groups]
        sums = rounded((self.a.codes.double() @ weights.T).long())
        factors = rounded(scales.double() * self.a.scales.double().reshape(-1, 1))
        return (sums * factors + bias).float().to(dtype)
