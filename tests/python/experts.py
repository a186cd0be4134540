"""Grouped operands in each layout, and the MoE layer in float64."""

import math
from itertools import accumulate

import torch
from torch.nn.functional import gelu

import octavo
from formats import FourBit
from octavo import Gate, Int4Weight, QuantizedTensor
from octavo._moe.call import Call, moe_arguments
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
QSERVE_STACKS = {"qserve-128": 128, "qserve-channel": None}
INTEGER_STACKS = ["int8-channel", *QSERVE_STACKS]
# The forms of real models' gates, with limits and caps that normal values reach.
GATES = {
    "swiglu": {},
    "clamped": {"limit": 1.5},
    "gpt-oss": {"gate": Gate("silu", "interleaved", alpha=1.702, up_offset=1.0), "limit": 1.5},
    "capped": {"gate": Gate(gate_cap=1.5, up_cap=2.5)},
    "geglu": {"gate": Gate("gelu_tanh")},
    "relu2": {"gate": Gate("relu2", "ungated")},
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


class Integers(Grouped):
    """A grouped product of INT8 rows. Each expert's must have the bits of a dense one."""

    def __init__(self, counts, n, k, device, name, layout="ragged"):
        super().__init__(counts, n, k, device, layout)
        self.plain = torch.randn(len(counts), n, k).to(device)
        self.b, self.name = quantized_stack(self.plain, name), name
        self.x = torch.randn(self.rows.shape).to(device)

    @property
    def a(self):
        return octavo.quantize_int8(self.x.unflatten(0, self.leading), sums=True)

    def expected(self):
        want = self.blank().flatten(0, -2)
        for plain, rows in zip(self.plain, self.slices, strict=True):
            a = octavo.quantize_int8(self.x[rows], sums=True)
            octavo.matmul(a, quantized_stack(plain, self.name), out=want[rows])
        return want.unflatten(0, self.leading)


def gated(gate_up, limit=None):
    return through(Gate(), limit, gate_up)


def halves_of(gate, products):
    """The gate's values and up's. With no gate, they are the same."""
    if gate.layout == "interleaved":
        return products[..., ::2], products[..., 1::2]
    return products.chunk(2, -1) if gate.layout == "halves" else (products, products)


def through(gate, limit, products):
    """The definition of a gate."""
    inner, up = halves_of(gate, products.double())
    if limit is not None:
        inner, up = inner.clamp(max=limit), up.clamp(-limit, limit)
    outer = gate.gate_cap * (inner / gate.gate_cap).tanh() if gate.gate_cap else inner
    up = gate.up_cap * (up / gate.up_cap).tanh() if gate.up_cap else up
    if gate.function == "silu":
        hidden = outer * (gate.alpha * inner).sigmoid()
    elif gate.function == "gelu_tanh":
        hidden = gelu(inner, approximate="tanh") * (outer / inner).nan_to_num(1)
    else:
        hidden = outer.relu() ** 2
    return hidden if gate.layout == "ungated" else hidden * (up + gate.up_offset)


def quantized_stack(plain, stack, block=(128, 128)):
    """`stack` is a name in `STACKS` or `QSERVE_STACKS`, or `None` for a `QuantizedTensor`."""
    if stack is None:
        return octavo.quantize(plain, block)
    if stack in QSERVE_STACKS:
        return octavo.quantize_int4(plain, QSERVE_STACKS[stack], search=False)
    return octavo.quantize_weight(plain, STACKS[stack][0], group_size=STACKS[stack][1])


def may_quantize(weight, input_format):
    """Whether the layer is permitted 8-bit inputs for these weights."""
    if isinstance(weight, Int4Weight):
        return input_format in (None, "int8")
    format = getattr(weight, "format", "fp8")
    return format != "int8" and (input_format or format) == "fp8"


class Layer:
    """The arguments of `octavo.moe`, which are drawn alike for every device.

    `gate` is a name in `GATES`, and `bias` the type of both biases.
    """

    # The most by which a row's result may differ from float64, and 16 or more together, in norm.
    # Each of up to eight roundings to bf16 adds 1.7e-3 in quadrature, and the gate doubles some.
    BOUNDS = 2e-2, 1e-2
    # FP8 moves a hidden value by at most 2^-4 of its size, and by 2.7e-2 on average.
    BOUNDS_IF_QUANTIZED = 2**-4, 4e-2

    def __init__(
        self, tokens, device, *, experts=5, choices=3, hidden=256, width=128, block=(128, 128),
        dtype=torch.bfloat16, stack=None, gate="swiglu", bias=None,
    ):  # fmt: skip
        def weights(n, k):
            plain = torch.randn(experts, n, k).to(device) / max(k, 1) ** 0.5
            return quantized_stack(plain, stack, block)

        self.options = dict(GATES[gate])
        rows = width if self.options.get("gate", Gate()).layout == "ungated" else 2 * width
        self.gate_up, self.down = weights(rows, hidden), weights(hidden, width)
        if bias is not None:
            self.options["gate_up_bias"] = (torch.randn(experts, rows) / 2).to(device, bias)
            self.options["down_bias"] = (torch.randn(experts, hidden) / 4).to(device, bias)
        self.draw(tokens, choices, dtype)

    def draw(self, tokens, choices=3, dtype=torch.bfloat16):
        """New tokens and routing."""
        (experts, hidden, _), device = self.down.shape, self.down.device
        self.x = torch.randn(tokens, hidden).to(device, dtype)
        self.ids = torch.randint(max(experts, 1), (tokens, choices)).to(device)
        self.weights = (torch.rand(tokens, choices) + 0.1).to(device)

    def keep(self, tokens):
        self.x, self.ids, self.weights = self.x[tokens], self.ids[tokens], self.weights[tokens]

    def run(self, **options):
        operands = self.x, self.ids, self.weights, self.gate_up, self.down
        return octavo.moe(*operands, **self.options | options)

    def way(self, **options):
        """The first word of the plan: "streamed", "tiled" or "steps"."""
        operands = self.x, self.ids, self.weights, self.gate_up, self.down
        arguments = moe_arguments(Call(*operands, **self.options | options))
        return torch.ops.octavo.explain_moe(*arguments, None).split()[0]

    def check(self, **options):
        got = self.run(**options)
        self.assert_close(got, **options)
        return got

    def terms(
        self, x, gate=None, limit=None, gate_up_bias=None, down_bias=None, first_expert=0,
        expert_map=None, weights_on_input=False, scale=1.0, **_others,
    ):  # fmt: skip
        """Each choice's weighted result for the float64 tokens `x`. This is the layer's formula."""
        terms = x.new_zeros(*self.ids.shape, x.shape[-1])
        for expert, (first, second) in enumerate(
            zip(values(self.gate_up), values(self.down), strict=True)
        ):
            own_ids = [first_expert + expert]
            if expert_map is not None:
                own_ids = torch.where(expert_map == expert)[0].tolist()
            tokens, choices = torch.where(torch.isin(self.ids, self.ids.new_tensor(own_ids)))
            weights = self.weights[tokens, choices, None].double()
            products = (x[tokens] * weights if weights_on_input else x[tokens]) @ first.T
            products += 0 if gate_up_bias is None else gate_up_bias[expert]
            results = through(gate or Gate(), limit, products) @ second.T
            results += 0 if down_bias is None else down_bias[expert]
            terms[tokens, choices] = scale * (results if weights_on_input else results * weights)
        return terms

    def possible_inputs(self, input_format):
        """The tokens as the first product may take them. Quantising them is exactly defined."""
        if isinstance(self.x, QuantizedTensor):
            return [values(self.x)]
        if not may_quantize(self.gate_up, input_format):
            return [self.x.double()]
        if isinstance(self.gate_up, Int4Weight):
            quantized = octavo.dequantize(octavo.quantize_int8(self.x)).double()
        else:
            quantized = values(expected_quantization(self.x, (1, input_width(self.gate_up))))
        is_promised = input_format is None and not isinstance(self.gate_up, octavo.Weight)
        return [quantized] if is_promised else [quantized, self.x.double()]

    def assert_close(self, got, **options):
        """It takes the options of `run`. Where a token's terms cancel, their size counts."""
        options = self.options | options
        input_format, usual = options.get("input_format"), getattr(self.x, "dtype", torch.bfloat16)
        assert got.dtype == options.get("out_dtype", usual)
        errors = []
        for x in self.possible_inputs(input_format):
            terms = self.terms(x, **options)
            want, size = terms, terms.norm(dim=-1)
            if options.get("combine", True):
                want = terms.sum(1)
                size = size.norm(dim=-1).maximum(want.norm(dim=-1))
            assert got.shape == want.shape
            errors.append(((got - want).norm(dim=-1), size))
        error, size = min(errors, key=lambda each: float(each[0].norm()))
        is_quantized = may_quantize(self.down, input_format)
        each_row, in_all = self.BOUNDS_IF_QUANTIZED if is_quantized else self.BOUNDS
        assert (error <= each_row * size).all(), f"rows are off by {error / size}"
        if len(error) >= 16:
            assert error.norm() <= in_all * size.norm(), f"off by {error.norm() / size.norm():.2%}"


def summed_over_ranks(share_out, layer, ranks, inputs, monkeypatch):
    """The last rank's result, where each rank adds what it sends to what the others have."""
    sent = []

    def all_reduce(total, group):
        sent.append(total.clone())
        total.copy_(sum(sent))

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    for rank in range(ranks):
        monkeypatch.setattr(octavo.parallel, "_place_in", lambda _, rank=rank: (rank, ranks))
        total = share_out(layer)(*inputs)
    return total
