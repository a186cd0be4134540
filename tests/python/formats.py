"""The table of formats. A format that is listed here inherits every test of the dense matmul."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import pytest
import torch

import octavo
from support import FLOATS, FP8, scales_shape, spread

TYPE_NAMES = {
    FP8: "fp8",
    torch.int8: "int8",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}


class Data(Enum):
    EXACT = auto()  # Small integers and power-of-two scales, which every back end sums exactly.
    RANDOM = auto()
    POSITIVE = auto()  # Rounding errors add up instead of cancelling.


def draw_values(shape, dtype, data, device):
    if dtype == torch.int8:
        least = 0 if data is Data.POSITIVE else -128
        codes = torch.randint(least, 128, shape, dtype=dtype, device=device)
        codes[..., :1] = least
        return codes
    if data is Data.EXACT:
        return torch.randint(-7, 8, shape, device=device).float().to(dtype)
    values = torch.randn(shape, device=device)
    if dtype == FP8:
        values = (values * 160).clamp(-448, 448)
    return (values.abs() if data is Data.POSITIVE else values).to(dtype)


def draw_scales(shape, code_type, data, device):
    """They keep results within the range of fp16."""
    if data is not Data.EXACT:
        return (torch.rand(shape, device=device) + 0.5) / 448
    powers = (1 << torch.randint(3, shape, device=device)) / 2
    return powers if code_type == FP8 else powers / 16


@dataclass(frozen=True)
class Blocks:
    """8-bit codes in plain rows, with a scale for each block. `None` stands for a whole axis."""

    byte_type: torch.dtype  # The 8-bit type that inputs may take.
    block: tuple[int | None, int | None]
    takes_bytes: bool = True  # Whether a tuned kernel multiplies it by such inputs.
    fuses: bool = False  # Whether an sm90 kernel has to offer to quantise a lone token itself.

    takes_halves = True
    has_zeros = is_packed = False

    @property
    def family(self):
        return TYPE_NAMES[self.byte_type]

    @property
    def name(self):
        whole = {(1, None): "channel", (None, None): "tensor"}
        return f"{self.family}-{whole.get(self.block) or 'x'.join(map(str, self.block))}"

    @property
    def scales_once(self):
        return self.block[1] is None

    def draw(self, n, k, device, data, _scale_dtype):
        block = (self.block[0] or max(n, 1), self.block[1] or max(k, 1))
        codes = draw_values((n, k), self.byte_type, data, device)
        scales = draw_scales(scales_shape(n, k, block), self.byte_type, data, device)
        return octavo.Weight(self.family, codes, scales, block)

    def quantize(self, weight):
        return octavo.quantize_weight(weight, self.family, group_size=self.block)

    def parts(self, weight):
        """The codes, scales and zeros in float64. A weight is `code * scale - zero`."""
        scales = spread(weight.scales.double(), weight.block, weight.shape)
        return weight.codes.double(), scales, 0


def plain_int4(n, k, device, *, per_channel=False, dtype=torch.float16, data=Data.RANDOM):
    """Valid weights that reach both ends of int8, as `pack_int4` takes them."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    scales = draw_scales((n,), torch.int8, data, device).to(dtype)
    most_step, most_zero_point = (8, 0) if data is Data.POSITIVE else (16, 15)
    if per_channel:
        return codes, torch.randint(most_zero_point + 1, (n,), device=device), scales, None
    steps = torch.randint(1, most_step + 1, (n, math.ceil(k / 128)), device=device)
    zero_points = torch.randint_like(steps, most_zero_point + 1)
    return codes, zero_points.clamp(15 - 127 // steps, 128 // steps), scales, steps


@dataclass(frozen=True)
class QServe:
    """Packed 4-bit codes. Per-channel weights have a zero for each channel in place of groups."""

    has_zeros: bool

    family = "qserve"
    byte_type = torch.int8
    takes_bytes = fuses = scales_once = is_packed = True
    takes_halves = False

    @property
    def name(self):
        return "qserve-channel" if self.has_zeros else "qserve-group"

    def draw(self, n, k, device, data, scale_dtype):
        plain = plain_int4(n, k, device, per_channel=self.has_zeros, dtype=scale_dtype, data=data)
        return octavo.pack_int4(*plain)

    def quantize(self, weight):
        return octavo.quantize_int4(weight, None if self.has_zeros else 128)

    def parts(self, weight):
        codes, zero_points, scales, steps = octavo.unpack_int4(weight)
        scales = scales.double()[:, None]
        if self.has_zeros:
            return codes.double(), scales, weight.zeros[: len(scales), None].double()
        zero_points, steps = (spread(each, (1, 128), codes.shape) for each in (zero_points, steps))
        return (codes.double() - zero_points) * steps, scales, 0


FORMATS = [
    Blocks(FP8, (128, 128), fuses=True),
    Blocks(FP8, (1, 128)),
    Blocks(FP8, (64, 64)),
    Blocks(FP8, (1, 32)),
    Blocks(FP8, (32, 32)),
    Blocks(FP8, (1, 16), takes_bytes=False),
    Blocks(FP8, (128, 256)),
    Blocks(FP8, (1, None)),
    Blocks(FP8, (None, None)),
    Blocks(torch.int8, (1, None)),
    Blocks(torch.int8, (None, None)),
    Blocks(torch.int8, (1, 128), takes_bytes=False),
    Blocks(torch.int8, (1, 32), takes_bytes=False),
    QServe(has_zeros=False),
    QServe(has_zeros=True),
]


@dataclass(frozen=True)
class Row:
    """A format, and the type of the inputs that it is multiplied by."""

    format: Blocks | QServe
    inputs: torch.dtype

    @property
    def name(self):
        return f"{self.format.name}-by-{TYPE_NAMES[self.inputs]}"

    @property
    def operands(self):
        """As a plan's description gives them."""
        return f"weights={self.format.family} inputs={TYPE_NAMES[self.inputs]}"

    @property
    def is_quantized(self):
        return self.inputs not in FLOATS

    @property
    def has_exact_sums(self):
        return self.inputs == torch.int8

    @property
    def is_tuned(self):
        """Whether a GPU must have a tuned kernel for it."""
        return self.is_quantized or (self.inputs != torch.float32 and self.format.takes_halves)

    @property
    def kind(self):
        """Rows of one kind differ only in the size of their blocks."""
        return self.operands, self.format.scales_once, self.format.has_zeros


ROWS = [
    Row(each, inputs)
    for each in FORMATS
    for inputs in ([each.byte_type] if each.takes_bytes else []) + FLOATS
]
NAMED = {row.name: row for row in ROWS}
# The first row of each kind, for checks on which the size of a block has no bearing.
KINDS = [row for row in ROWS if row is next(each for each in ROWS if each.kind == row.kind)]


def over(entries, where=lambda _: True):
    """Runs a test for each of these rows, as `row`, or for each of these formats, as `format`."""
    name = "row" if isinstance(entries[0], Row) else "format"
    return pytest.mark.parametrize(name, list(filter(where, entries)), ids=lambda each: each.name)
