"""Operands, and the definitions of the operations in plain PyTorch."""

import math

import torch

from octavo import Int4Weight, QuantizedTensor, Weight, dequantize
from octavo._weight import FourBitWeight

FP8 = torch.float8_e4m3fn
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def scales_shape(rows, cols, block):
    return math.ceil(rows / block[0]), math.ceil(cols / block[1])


def spread(scales, block, shape):
    """One scale for each element."""
    rows = torch.arange(shape[-2], device=scales.device) // block[0]
    cols = torch.arange(shape[-1], device=scales.device) // block[1]
    return scales[..., rows, :][..., cols]


def expected_quantization(x, block, *, floor=1e-4, ue8m0=False):
    x = x.float()
    rows, cols = scales_shape(*x.shape[-2:], block)
    padding = (0, cols * block[1] - x.shape[-1], 0, rows * block[0] - x.shape[-2])
    blocks = torch.nn.functional.pad(x.abs(), padding)
    blocks = blocks.unflatten(-1, (cols, block[1])).unflatten(-3, (rows, block[0]))
    scales = blocks.amax((-3, -1)).clamp_min(floor) * torch.tensor(1 / 448, device=x.device)
    if ue8m0:
        fraction, exponent = torch.frexp(scales.cpu().double())
        rounded = torch.exp2(exponent.double() - (fraction == 0.5).double())
        scales = rounded.float().to(x.device)
    codes = (x / spread(scales, block, x.shape)).clamp(-448, 448).to(FP8)
    return QuantizedTensor(codes, scales, block)


def assert_same_bits(got, want):
    if isinstance(got, QuantizedTensor):
        assert_same_bits(got.scales, want.scales)
        assert_same_bits(got.codes, want.codes)
        return
    assert got.dtype == want.dtype
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
    torch.testing.assert_close(got.view(bits), want.view(bits).to(got.device), rtol=0, atol=0)


def nibbles(codes):
    """Two to a byte, with even columns in the low halves."""
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def stored_parts(weight):
    """The arguments that would make this 4-bit weight again."""
    names = ("format", "codes", "scales", "block", "zeros", "global_scale", "g_idx", "shape")
    return {name: getattr(weight, name) for name in names}


def rebuilt(weight, **changes):
    return Weight(**stored_parts(weight) | changes)


def four_bit_values(format, codes, scales, block, zeros, global_scale, g_idx, shape):
    columns = torch.arange(shape[-1], device=codes.device)
    groups = columns // block[1] if g_idx is None else g_idx.long()
    groups = groups[..., None, :].expand(shape)
    codes = (codes[..., columns // 2] >> 4 * (columns % 2)) & 15
    if format == "int4":
        values = codes.double() - (8 if zeros is None else zeros.gather(-1, groups))
    else:
        values = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)[codes]
    if format == "mxfp4":
        scales = ((scales.long() + 1023 - 127) << 52).view(torch.float64)
    values = values * scales.double().gather(-1, groups)
    if global_scale is None:
        return values
    return values * global_scale[(..., *[None] * (len(shape) - global_scale.dim()))]


def input_width(weight):
    """The FP8 inputs that share a scale."""
    return max(weight.shape[-1], 1) if isinstance(weight, FourBitWeight) else weight.block[1]


def values(x):
    if isinstance(x, Int4Weight):
        return dequantize(x).double()
    if isinstance(x, FourBitWeight):
        return four_bit_values(**stored_parts(x))
    return x.codes.double() * spread(x.scales.double(), x.block, x.shape)


def normalised(x, weight, epsilon=1e-6):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.double()


def product(a, b, bias=None):
    result = values(a) @ values(b).T
    return result if bias is None else result + bias.double()


def error_bound(a, b):
    """The most by which each result may differ from `product`."""
    return 2**-8 * (values(a).abs() @ values(b).abs().T)


def assert_exact(got, a, b, bias=None):
    torch.testing.assert_close(got, product(a, b, bias).float().to(got.dtype), rtol=0, atol=0)


def integers(rows, cols, block, device):
    """Small integers with power-of-two scales: every back end must multiply these exactly."""
    codes = torch.randint(-7, 8, (rows, cols), device=device).float().to(FP8)
    exponents = torch.randint(-1, 2, scales_shape(rows, cols, block), device=device)
    return QuantizedTensor(codes, torch.exp2(exponents.float()), block)


def normals(rows, cols, block, device):
    codes = (torch.randn(rows, cols, device=device) * 160).clamp(-448, 448).to(FP8)
    scales = (torch.rand(scales_shape(rows, cols, block), device=device) + 0.5) / 448
    return QuantizedTensor(codes, scales, block)


def operands(m, n, k, device, block=(128, 128), make=integers):
    return make(m, k, (1, block[1]), device), make(n, k, block, device)


def integer_bias(n, device, dtype=torch.bfloat16):
    return torch.randint(-50, 50, (n,), device=device).to(dtype)


def rows_of(x, rows):
    if isinstance(x, FourBitWeight):  # Then `rows` is an expert.
        parts = stored_parts(x)
        own = {name: each[rows] for name, each in parts.items() if isinstance(each, torch.Tensor)}
        if parts["g_idx"] is not None:
            own["g_idx"] = parts["g_idx"].expand(x.shape[::2])[rows]
        return Weight(**parts | own | {"shape": x.shape[1:]})
    return QuantizedTensor(x.codes[rows], x.scales[rows], x.block)


def embed(tensor, *, offset=0, gap=0, step=1):
    """The same values, as a view into a larger buffer that is otherwise full of NaN."""
    rows, cols = tensor.shape
    pitch = cols * step + gap
    size = tensor.element_size() * (2 * offset + rows * pitch + 1)
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, (pitch, step), offset).copy_(tensor)


def magnitudes(x):
    return QuantizedTensor(x.codes.float().abs().to(FP8), x.scales, x.block)


def with_aligned_scales(x):
    """With each row of scales on a 16-byte boundary, where TMA can read it."""
    return QuantizedTensor(x.codes, embed(x.scales, gap=-x.scales.shape[1] % 4), x.block)


def transposed(tensor):
    return tensor.mT.contiguous().mT


class GuardedOutput:
    """An output full of NaN, with more NaN before it, after it and in its gaps."""

    def __init__(self, m, n, dtype, device, *, offset=64, gap=0, step=1):
        blank = torch.full((m, n), math.nan, dtype=dtype, device=device)
        self.view = embed(blank, offset=offset, gap=gap, step=step)

    def repair(self):
        """Fills it all with NaN again, and says whether anything outside the output had changed."""
        self.view.fill_(math.nan)
        storage = self.view.new_empty(0).set_(self.view.untyped_storage())
        was_damaged = not storage.isnan().all()
        storage.fill_(math.nan)
        return was_damaged

    def assert_surroundings_untouched(self):
        result = self.view.clone()
        assert not self.repair(), "something outside the output was written"
        self.view.copy_(result)


def constant_weight(format, code, k, scales, device, block=None, dtype=torch.float16, **others):
    """Every code is the same. The scales are a list for each channel, and bytes if of 8 bits."""
    scales = torch.tensor(scales, dtype=dtype if format == "int4" else torch.uint8, device=device)
    codes = nibbles(torch.full((*scales.shape[:-1], k), code, device=device))
    types = {"zeros": torch.uint8, "global_scale": torch.float32, "g_idx": torch.int32}
    others = {name: torch.tensor(x, dtype=types[name], device=device) for name, x in others.items()}
    return Weight(format, codes, scales, block, **others)
