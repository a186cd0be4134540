"""What only INT8 inputs have, with exact sums, and only QServe's weights."""

import math
from dataclasses import replace

import pytest
import torch

import octavo
from cases import Case, map_tensors
from formats import ROWS, Data, over
from four_bit import Product
from octavo._plans import all_plans
from plans import extremes
from support import assert_same_bits

over_exact_rows = over(ROWS, lambda row: row.has_exact_sums)


@over_exact_rows
def test_scales_may_lack_their_last_axis(device, row):
    case = Case(row, 12, 32, 128, device)
    want = case.run()
    for view in (lambda x: x[5], lambda x: x.unflatten(0, (3, 4)).transpose(0, 1)):
        part = case.with_inputs(view)
        part.a = octavo.Int8Rows(
            *(None if x is None else x.squeeze(-1) for x in vars(part.a).values())
        )
        assert_same_bits(part.run(), view(want))


@pytest.mark.parametrize("m", [1, 16])
def test_a_channels_zero_adds_nothing_to_the_inputs_error(backend_device, m):
    """With the sum of the unquantised inputs it would be 2.2%."""
    weight = octavo.quantize_int4(torch.randn(256, 1024, device=backend_device), None)
    x = torch.randn(m, 1024, device=backend_device).half()
    want = x.float() @ octavo.dequantize(weight, torch.float32).T
    assert (octavo.linear(x, weight) - want).norm() < 0.011 * want.norm()


@over_exact_rows
def test_every_gpu_plan_gives_the_references_bits(gpu_backend, row, monkeypatch):
    case = Case(row, 19, 72, 4112, "cuda", Data.RANDOM, bias=torch.float32)
    case.bias.normal_()
    got = [plan.run(case.a, case.b, torch.zeros(19, 72).cuda(), case.bias) for plan in case.plans()]
    monkeypatch.setenv("OCTAVO_BACKEND", "reference")
    case.a, case.b = (map_tensors(each, torch.Tensor.cpu) for each in (case.a, case.b))
    case.bias = case.bias.cpu()
    assert_same_bits(torch.stack(got), case.run().expand(len(got), -1, -1))


@pytest.mark.parametrize("weight", [-128, 127])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_largest_sums_fit(backend_device, is_packed, weight):
    k = 131_071

    def filled(shape, value, dtype=torch.int8):
        return torch.full(shape, value, dtype=dtype, device=backend_device)

    one = filled((1, 1), 1, torch.float32)
    b = octavo.Weight("int8", filled((1, k), weight), one)
    if is_packed:
        code, zero_point, step = (0, 8, 16) if weight < 0 else (1, 0, 127)
        groups = (1, 1024)
        b = octavo.pack_int4(
            filled((1, k), code), filled(groups, zero_point), one[0], filled(groups, step)
        )
    a = octavo.Int8Rows(filled((1, k + 1), -128)[:, :k], one)
    want = filled((1, 1), -128 * weight * k, torch.float32)
    for plan in extremes(all_plans(a, b)):
        assert torch.equal(plan.run(a, b, torch.zeros_like(want)), want), plan.description


@over(ROWS, lambda row: row.format.name == "qserve-group")
def test_any_valid_group_scale_decodes(backend_device, row):
    """Negative and large ones too, though the quantiser makes neither."""
    steps = torch.arange(-128, 128, device=backend_device)[:, None]
    case = Case(row, 3, 256, 128, backend_device)
    codes, _, scales, _ = octavo.unpack_int4(case.b)
    codes = codes.clamp(max=(127 // steps.abs().clamp(min=1)).to(torch.uint8))
    case.b = octavo.pack_int4(codes, torch.zeros_like(steps), scales, steps)
    case.check(case.run())


def _weight(call, **changes):
    return {"b": octavo.Int4Weight(**vars(call["b"]) | changes, check=False)}


FAULTS = {
    r"a\.codes: expected int8, got Byte": lambda c: {
        "a": replace(c["a"], codes=c["a"].codes.byte())
    },
    r"a\.scales: expected shape \[4, 1\], got \[2, 2\]": lambda c: {
        "a": replace(c["a"], scales=c["a"].scales.view(2, 2))
    },
    r"a\.sums: expected each row's sum": lambda c: _weight(
        c, group_scales=None, group_zeros=None, zeros=c["b"].scales
    ),
    r"b: expected shape \[N, 128\] to match": lambda c: {
        "a": replace(c["a"], codes=c["a"].codes[:, :128])
    },
    r"b\.packed: expected shape \[64, 128\], got \[64, 64\]": lambda c: _weight(
        c, packed=c["b"].packed[:, :64]
    ),
    r"b\.packed: expected int8, got Int": lambda c: _weight(c, packed=c["b"].packed.int()),
    r"b\.group_zeros: expected shape \[2, 64\], got \[1, 64\]": lambda c: _weight(
        c, group_zeros=c["b"].group_zeros[:1]
    ),
    r"b\.scales: expected shape \[64\], got \[1, 64\]": lambda c: _weight(
        c, scales=c["b"].scales[None]
    ),
    r"b\.scales: expected a tensor on": lambda c: _weight(c, scales=c["b"].scales.to("meta")),
    r"b: expected .* K under 131072, .* got \[64, 131072\]": lambda c: _weight(
        c, shape=(64, 131072)
    ),
    r"bias: expected shape \[64\]": lambda c: {"bias": c["b"].scales[1:]},
    r"out: expected shape \[4, 64\]": lambda c: {"out": c["out"][1:]},
    r"out: .* overlaps b\.scales": lambda c: _weight(c, scales=c["out"][1]),
    r"out: .* overlaps a\.scales": lambda c: {"a": replace(c["a"], scales=c["out"][:, 0])},
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_bad_input_is_named(device, complaint):
    case = Product(4, 64, 256, device)
    call = {"a": case.a, "b": case.b, "out": torch.full((4, 64), math.nan, device=device)}
    with pytest.raises(ValueError, match=complaint):
        octavo.matmul(**call | FAULTS[complaint](call))
    assert call["out"].isnan().all()


def test_formats_do_not_mix():
    case, fp8 = Product(4, 64, 256, "cpu"), octavo.quantize(torch.ones(4, 256))
    with pytest.raises(TypeError, match="a: expected Int8Rows"):
        octavo.matmul(fp8, case.b)
    with pytest.raises(TypeError, match="a: expected a QuantizedTensor"):
        octavo.matmul(case.a, fp8)
