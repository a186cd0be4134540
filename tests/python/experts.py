"""Grouped operands in each layout, and the MoE layer in plain PyTorch."""

import math
from itertools import accumulate

import torch
from torch.nn.functional import silu

import octavo
from formats import FourBit
from octavo import QuantizedTensor
from support import (
    expected_quantization,
    input_width,
    integers,
    product,
    rows_of,
    scales_shape,
    values,
)

LAYOUTS = ["ragged", "offsets", "ends", "masked", "row_ids"]
# Each is the format and the block of a stack of experts. `None` stands for a whole axis.
STACKS = {
    "fp8-128x128": ("fp8", (128, 128)),
    "fp8-1x32": ("fp8", (1, 32)),
    "fp8-channel": ("fp8", (1, None)),
    "int8-channel": ("int8", (1, None)),
    "int8-tensor": ("int8", (None, None)),
    "int8-1x128": ("int8", (1, 128)),
    "int4-32": ("int4", (1, 32)),
    "int4-128": ("int4", (1, 128)),
    "mxfp4": ("mxfp4", (1, 32)),
    "nvfp4": ("nvfp4", (1, 16)),
}


def stack(experts, n, k, block, device, make=integers):
    rows, cols = scales_shape(n, k, block)
    tall = make(experts * rows * block[0], k, block, device)
    codes = tall.codes.view(experts, rows * block[0], k)[:, :n].contiguous()
    return QuantizedTensor(codes, tall.scales.view(experts, rows, cols), block)


def place(layout, counts):
    """Where each expert's rows start, the number of rows, and the arguments that say so."""
    experts = len(counts)
    if layout == "masked":
        capacity = max(counts, default=0) + 3
        return [e * capacity for e in range(experts)], experts * capacity, {"counts": counts}
    if layout == "ragged":  # In reverse order, with gaps.
        *starts, rows = accumulate((count + 1 for count in reversed(counts)), initial=2)
        return starts[::-1], rows, {"counts": counts, "starts": starts[::-1]}
    if layout == "row_ids":
        *starts, rows = accumulate((math.ceil(count / 128) * 128 for count in counts), initial=128)
        ids = [-1] * (rows + 5)
        for expert, (start, count) in enumerate(zip(starts, counts, strict=True)):
            ids[start : start + count] = [expert] * count
        return starts, len(ids), {"row_ids": ids}
    offsets = list(accumulate(counts, initial=1 if layout == "offsets" else 0))
    return offsets[:-1], offsets[-1] + 2, {"offsets": offsets[layout == "ends" :]}


class Grouped:
    """A grouped product. Rows of no expert hold NaN, in their codes and in their scales."""

    def __init__(
        self, counts, n, k, device, layout="ragged", block=(128, 128), make=integers, index=None
    ):
        starts, rows, groups = place(layout, counts)
        self.slices = [slice(s, s + count) for s, count in zip(starts, counts, strict=True)]
        self.groups = {
            name: torch.tensor(each, dtype=index or torch.int32, device=device)
            for name, each in groups.items()
        }
        self.b = stack(len(counts), n, k, block, device, make)
        self.rows = make(rows, k, (1, block[1]), device)
        unowned = torch.ones(rows, dtype=torch.bool)
        for rows_of_expert in self.slices:
            unowned[rows_of_expert] = False
        self.unowned = unowned.to(device)
        self.rows.codes.view(torch.uint8)[self.unowned] = 0xFF
        self.rows.scales[self.unowned] = math.nan
        self.leading = (len(counts), rows // max(len(counts), 1)) if layout == "masked" else (rows,)

    @property
    def a(self):
        parts = (self.rows.codes, self.rows.scales)
        return QuantizedTensor(*(x.unflatten(0, self.leading) for x in parts), self.rows.block)

    def blank(self, dtype=torch.float32):
        """An output whose every value shows whether it was written."""
        return torch.full(
            (*self.leading, self.b.shape[1]), 0.125, dtype=dtype, device=self.b.device
        )

    def run(self, dtype=torch.float32, **options):
        out = self.blank(dtype)
        return octavo.grouped_matmul(self.a, self.b, **self.groups, out=out, **options)

    def explain(self, **options):
        return octavo.explain_grouped_matmul(self.a, self.b, **self.groups, **options)

    def expected(self):
        want = self.blank(torch.float64).flatten(0, -2)
        for expert, rows in enumerate(self.slices):
            if rows.stop > rows.start:
                want[rows] = product(rows_of(self.rows, rows), rows_of(self.b, expert))
        return want.unflatten(0, self.leading)

    def assert_exact(self, got):
        torch.testing.assert_close(got, self.expected().float().to(got.dtype), rtol=0, atol=0)


class Unquantised(Grouped):
    """A grouped product of plain rows by a `Weight`, both of small integers."""

    def __init__(self, counts, n, k, device, name, layout="ragged", dtype=torch.bfloat16):
        format, (rows, cols) = STACKS[name]
        super().__init__(counts, n, k, device, layout, (rows or max(n, 1), cols or max(k, 1)))
        if format in ("fp8", "int8"):
            codes = self.b.codes.float().to(torch.int8) if format == "int8" else self.b.codes
            self.b = octavo.Weight(format, codes, self.b.scales, self.b.block)
        else:
            four_bit = FourBit(format, cols, dtype, symmetric=cols == 32)
            self.b = octavo.Weight(**four_bit.draw_parts(self.b.shape, device))
        self.dtype = dtype

    @property
    def a(self):
        return values(self.rows).to(self.dtype).unflatten(0, self.leading)


def gated(gate_up, limit=None):
    gate, up = gate_up.double().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(gate) * up


class Layer:
    """The arguments of `octavo.moe`. With `stack`, a name in `STACKS`, they are `Weight`s."""

    def __init__(
        self, tokens, device, *, experts=5, choices=3, hidden=256, width=128, block=(128, 128),
        dtype=torch.bfloat16, stack=None,
    ):  # fmt: skip
        def weights(n, k):
            plain = torch.randn(experts, n, k, device=device) / max(k, 1) ** 0.5
            if stack is None:
                return octavo.quantize(plain, block)
            return octavo.quantize_weight(plain, STACKS[stack][0], group_size=STACKS[stack][1])

        self.gate_up, self.down = weights(2 * width, hidden), weights(hidden, width)
        self.x = torch.randn(tokens, hidden, device=device).to(dtype)
        self.ids = torch.randint(max(experts, 1), (tokens, choices), device=device)
        self.weights = torch.rand(tokens, choices, device=device) + 0.1

    def run(self, **options):
        return octavo.moe(self.x, self.ids, self.weights, self.gate_up, self.down, **options)

    def expected(self, limit=None, first_expert=0, in_fp8=(True, True)):
        """`in_fp8` says whether the inputs of each product are quantised."""

        def project(x, weights, expert, quantizes):
            if quantizes:
                x = values(expected_quantization(x, (1, input_width(weights))))
            else:
                x = x.to(self.x.dtype).double()
            product = x @ values(rows_of(weights, expert)).T
            return product.to(torch.bfloat16 if self.x.dtype == torch.bfloat16 else torch.float32)

        total = torch.zeros_like(self.x, dtype=torch.float64)
        for expert in range(self.down.shape[0]):
            tokens, choices = torch.where(self.ids == first_expert + expert)
            if len(tokens):
                hidden = gated(project(self.x[tokens], self.gate_up, expert, in_fp8[0]), limit)
                rows = project(hidden, self.down, expert, in_fp8[1]).double()
                total.index_add_(0, tokens, rows * self.weights[tokens, choices, None])
        return total

    def assert_close(self, got, **options):
        """Where the first product's last bits differ, a few codes move by a step of 6% or more.

        Quantising either product's inputs changes the whole result by about 2% or more.
        """
        assert (got.shape, got.dtype) == (self.x.shape, self.x.dtype)
        want = self.expected(**options)
        error, size = (got - want).norm(dim=-1), want.norm(dim=-1)
        assert (error <= 3e-2 * size).all(), f"rows are off by {error / size}"
        assert error.norm() <= 1e-2 * want.norm(), f"off by {error.norm() / want.norm():.2%}"
