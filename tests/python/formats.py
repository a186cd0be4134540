"""The table of formats. A format that is listed here inherits every test of the dense matmul."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import pytest
import torch

import octavo
from support import FLOATS, FP8, nibbles, rebuilt, scales_shape, spread, values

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
    drawn = torch.randn(shape, device=device)
    if dtype == FP8:
        drawn = (drawn * 160).clamp(-448, 448)
    return (drawn.abs() if data is Data.POSITIVE else drawn).to(dtype)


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
    has_zeros = is_packed = has_records = False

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
    takes_halves = has_records = False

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


@dataclass(frozen=True)
class FourBit:
    """INT4, MXFP4 or NVFP4. Only sm90 has tuned kernels that multiply any by FP8 inputs."""

    format: str
    group_size: int | None
    scale_type: torch.dtype | None = None  # INT4's.
    symmetric: bool = True
    takes_bytes: bool = False

    byte_type = FP8
    takes_halves = is_packed = has_records = True
    has_zeros = fuses = False

    @property
    def family(self):
        return "uint4" if self.format == "int4" else "e2m1"

    @property
    def name(self):
        if self.format != "int4":
            return self.format
        zeros = "sym" if self.symmetric else "asym"
        return f"int4-{self.group_size or 'channel'}-{zeros}-{TYPE_NAMES[self.scale_type]}"

    @property
    def scales_once(self):
        return self.group_size is None

    def draw(self, n, k, device, data, _scale_dtype=None):
        return octavo.Weight(**self.draw_parts((n, k), device, data))

    def draw_parts(self, shape, device, data=Data.EXACT):
        """The arguments of `Weight`, for a matrix or a stack."""

        def integers(low, high, shape):
            return torch.randint(low, high + 1, shape, device=device).to(torch.uint8)

        *rows, k = shape
        size = self.group_size or max(k, 1)
        groups = (*rows, math.ceil(k / size))
        is_positive = data is Data.POSITIVE
        zeros = global_scale = None
        if self.format == "int4":
            codes = integers(8 * is_positive, 15, shape)
            zeros = None if self.symmetric else integers(0, 8 if is_positive else 15, groups)
            scales = draw_scales(groups, torch.int8, data, device) * 4
            signs = 1 if is_positive else integers(0, 1, groups) * 2.0 - 1
            scales = (scales * signs).to(self.scale_type)
        else:
            codes = integers(0, 7 if is_positive else 15, shape)
            scales = integers(124, 126, groups)
        if self.format == "nvfp4":
            global_scale = draw_scales(rows, torch.int8, data, device) * 4
            exact = draw_scales(groups, FP8, Data.EXACT, device).to(FP8)
            scales = exact if data is Data.EXACT else integers(0, 0x7E, groups).view(FP8)
        return {
            "format": self.format, "codes": nibbles(codes), "scales": scales, "block": (1, size),
            "zeros": zeros, "global_scale": global_scale, "g_idx": None, "shape": tuple(shape),
        }  # fmt: skip

    def quantize(self, weight):
        options = {"group_size": self.group_size, "symmetric": self.symmetric}
        return octavo.quantize_weight(weight, self.format, **options)

    def parts(self, weight):
        return values(weight), 1, 0

    def rescaled(self, weight, factors):
        """Times a power of two or zero for each group, as nearly as the scales' type allows."""
        if self.format == "nvfp4":
            return rebuilt(weight, global_scale=weight.global_scale * factors[:, 0])
        if self.format == "mxfp4":
            exponents = weight.scales + factors.abs().log2().round()
            return rebuilt(weight, scales=exponents.clamp(min=0).to(torch.uint8))
        if self.scale_type == torch.float16:
            factors = factors.sign() * factors.abs().clamp(2**-10, 2**20)
        return rebuilt(weight, scales=(weight.scales * factors).to(self.scale_type))


# By bf16 and by fp16 inputs, these reach each case of each decoder.
FOUR_BIT = [
    FourBit("int4", 128, torch.bfloat16, symmetric=False, takes_bytes=True),
    FourBit("int4", 32, torch.bfloat16),
    FourBit("int4", 64, torch.float16, symmetric=False),
    FourBit("int4", 256, torch.float16, takes_bytes=True),
    FourBit("int4", None, torch.float32, symmetric=False),
    FourBit("int4", 16, torch.float32, symmetric=False),
    FourBit("mxfp4", 32, takes_bytes=True),
    FourBit("nvfp4", 16),
]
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
    *FOUR_BIT,
]


@dataclass(frozen=True)
class Row:
    """A format, and the type of the inputs that it is multiplied by."""

    format: Blocks | QServe | FourBit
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
    def is_tuned_on_sm90_alone(self):
        return self.format.has_records and self.is_quantized

    @property
    def permission(self):
        """The `input_format` that lets a layer quantise its inputs."""
        return "fp8" if self.format.has_records else None

    @property
    def kind(self):
        """Rows of one kind differ only in their blocks: in size, or in what a record holds."""
        if self.format.has_records:
            return self.operands, self.format.format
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
