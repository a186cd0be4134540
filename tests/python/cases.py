"""A product for any row of the table of formats, and the judge of its result."""

import copy

import torch

import octavo
from formats import Data, draw_scales, draw_values
from octavo._plans import all_plans
from octavo._weight import FourBitWeight
from support import FP8, input_width, integer_bias, scales_shape, stored_parts, values


def map_tensors(operand, change, only=None):
    """The operand with each tensor changed, which no constructor then checks or copies.

    A repacked weight is made again from its changed stored form.
    """
    if isinstance(operand, torch.Tensor):
        return change(operand)
    is_repacked = isinstance(operand, FourBitWeight)
    parts = stored_parts(operand) if is_repacked else vars(result := copy.copy(operand))
    for name, value in parts.items():
        if isinstance(value, torch.Tensor) and only in (None, name):
            parts[name] = change(value)
    return octavo.Weight(**parts) if is_repacked else result


def released(weight):
    """The weight in a type whose layers always quantise their inputs, if it has one."""
    if not isinstance(weight, octavo.Weight):
        return weight
    if weight.format == "fp8":
        return octavo.QuantizedTensor(weight.codes, weight.scales, weight.block)
    return None


def _rounded(x):
    return x.float().double()


class Case:
    """Operands `a` and `b`, and perhaps a bias of the given type. Tests may change all three."""

    def __init__(
        self, row, m, n, k, device, data=Data.EXACT, *, bias=None, scale_dtype=torch.float32
    ):
        self.row, self.is_exact = row, data is Data.EXACT or row.has_exact_sums
        if row.has_exact_sums and data is Data.EXACT:
            data = Data.RANDOM  # The definition gives the bits for any scales.
        self.b = row.format.draw(n, k, device, data, scale_dtype)
        self.bias = None if bias is None else integer_bias(n, device, bias)
        self.a = draw_values((m, k), row.inputs, data, device)
        if row.inputs == FP8:
            block = (1, input_width(self.b))
            scales = draw_scales(scales_shape(m, k, block), FP8, data, device)
            self.a = octavo.QuantizedTensor(self.a, scales, block)
        elif row.inputs == torch.int8:
            scales = draw_scales((m, 1), torch.int8, data, device).to(scale_dtype)
            sums = torch.randn_like(scales) if row.format.has_zeros else None
            self.a = octavo.Int8Rows(self.a, scales, sums)

    def with_inputs(self, change):
        result = copy.copy(self)
        result.a = map_tensors(self.a, change)
        return result

    def rescale(self, factors):
        """Multiplies the weights' blocks by these in turn, along both axes.

        Every other token is zero in every other block, so that large scales cannot hide the errors
        of small ones.
        """

        def in_turn(grid):
            turn = torch.arange(len(grid))[:, None] + torch.arange(grid.shape[1])
            return torch.tensor(factors)[turn % len(factors)].to(grid.device)

        if self.row.format.has_records:
            self.b = self.row.format.rescaled(self.b, in_turn(self.b.scales))
        else:
            for stored in (self.b.scales, getattr(self.b, "zeros", None)):
                if stored is not None:
                    grid = stored.view(len(stored), -1)
                    grid *= in_turn(grid)
        if not self.row.format.scales_once:
            inputs = self.a.codes.view(torch.uint8) if self.row.is_quantized else self.a
            for block in inputs.split(self.b.block[1], 1)[::2]:
                block[::2] = 0

    def quantize(self, x):
        """As `linear` does for these weights."""
        if self.row.format.byte_type == FP8:
            return octavo.quantize(x, input_width(self.b))
        return octavo.quantize_int8(x, sums=self.row.format.has_zeros)

    @property
    def _input_format(self):
        return {} if self.row.is_quantized else {"input_format": "none"}

    def run(self, dtype=torch.float32, **options):
        call = octavo.matmul if self.row.is_quantized else octavo.linear
        options = {"out_dtype": None if "out" in options else dtype, **options}
        return call(self.a, self.b, self.bias, **options, **self._input_format)

    def explain(self, **options):
        return octavo.explain_matmul(self.a, self.b, **options, **self._input_format)

    def plans(self, **options):
        return all_plans(self.a, self.b, **options, **self._input_format)

    def _values(self):
        codes, scales, zeros = self.row.format.parts(self.b)
        return values(self.a) if self.row.is_quantized else self.a.double(), codes * scales - zeros

    @property
    def _has_defined_bits(self):
        return self.row.has_exact_sums and self.a.shape[-1] > 0

    def expected(self):
        """In float64."""
        bias = -0.0 if self.bias is None else self.bias.double()
        if not self.row.has_exact_sums:
            inputs, weights = self._values()
            return inputs @ weights.T + bias
        # float64 holds each product of two fp32 values, so this rounds where the definition does.
        codes, scales, zeros = self.row.format.parts(self.b)
        sums = _rounded((self.a.codes.double() @ codes.T).long())
        if self.row.format.has_zeros:
            bias = _rounded(bias - zeros[:, 0] * self.a.sums.double())
        if not self._has_defined_bits:
            return sums + bias
        return sums * _rounded(scales[:, 0] * self.a.scales.double()) + bias

    def judge(self, dtype):
        """A function that says what is wrong with a result of this type, or else gives None."""
        want = self.expected()
        if self.is_exact:
            want, slack = want.float().to(dtype), 0
        else:
            inputs, weights = self._values()
            slack = (2**-8 if self.row.is_quantized else 2**-7) * (inputs.abs() @ weights.abs().T)
            slack += (want.abs() + slack) * torch.finfo(dtype).eps / 2

        def complaint(got):
            if (got.shape, got.dtype) != (want.shape, dtype):
                return f"expected {dtype} {list(want.shape)}, got {got.dtype} {list(got.shape)}"
            right = got == want if self.is_exact else (got - want).abs() <= slack
            if self._has_defined_bits:
                right &= got.signbit() == want.signbit()
            if right.all():
                return None
            return _describe(~(right | (got.isnan() & want.isnan())), got, want)

        return complaint

    def check(self, got, note=""):
        complaint = self.judge(got.dtype)(got)
        assert complaint is None, f"{complaint}\n{note}"


def _describe(wrong, got, want):
    places = wrong.nonzero()
    if len(places) == 0:
        return None
    first = tuple(places[0].tolist())
    return (
        f"{len(places)} of {list(got.shape)} are wrong ({int(got[wrong].isnan().sum())} NaN), "
        f"between {places.amin(0).tolist()} and {places.amax(0).tolist()}; "
        f"at {list(first)} expected {want[first].item():.9g}, got {got[first].item():.9g}"
    )
