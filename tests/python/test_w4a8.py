import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from four_bit import Product
from octavo._plans import all_plans
from support import FLOATS, GuardedOutput, assert_same_bits, embed, transposed


@given(
    m=st.integers(0, 9) | st.integers(0, 300),
    n=st.integers(0, 200) | st.sampled_from([32, 96, 128, 384]),
    k=st.integers(0, 300) | st.sampled_from([128, 400, 1024]),
    per_channel=st.booleans(),
    bias=st.booleans(),
    dtype=st.sampled_from(FLOATS),
    out_dtype=st.sampled_from(FLOATS),
    max_sms=st.sampled_from([None, 1, 5]),
)
def test_any_shape_gives_the_defined_bits(
    backend_device, m, n, k, per_channel, bias, dtype, out_dtype, max_sms
):
    case = Product(m, n, k, backend_device, per_channel=per_channel, dtype=dtype, bias=bias)
    got = octavo.matmul(case.a, case.b, case.bias, out_dtype=out_dtype, max_sms=max_sms)
    assert_same_bits(got, case.expected(out_dtype))


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 4096), (61, 1056, 14336), (1030, 4640, 1152)])
def test_every_plan_gives_the_same_bits(m, n, k, per_channel):
    case = Product(m, n, k, "cuda", per_channel=per_channel, bias=True)
    want = case.expected(torch.float16)
    for plan in all_plans(case.a, case.b):
        got = plan.run(case.a, case.b, torch.full_like(want, math.nan), case.bias)
        assert torch.equal(got, want), plan.description


@pytest.mark.parametrize("n", [32, 96, 41])
@pytest.mark.parametrize("layout", [{}, {"gap": 8}, {"offset": 3, "gap": 1}, {"step": 2}], ids=str)
def test_every_column_is_written_and_nothing_else(backend_device, n, layout):
    case = Product(19, n, 256, backend_device)
    out = GuardedOutput(19, n, torch.float16, backend_device, **layout)
    octavo.matmul(case.a, case.b, out=out.view)
    assert_same_bits(out.view, case.expected(torch.float16))
    out.assert_surroundings_untouched()


@pytest.mark.parametrize(
    "view", [lambda x: embed(x, gap=16), lambda x: embed(x, offset=1), transposed]
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_strides_are_honoured(backend_device, view, per_channel):
    case = Product(5, 64, 256, backend_device, per_channel=per_channel)

    def viewed(operand):
        tensors = {name: x for name, x in vars(operand).items() if isinstance(x, torch.Tensor)}
        columns = {name: view(x.reshape(len(x), -1)).view_as(x) for name, x in tensors.items()}
        return replace(operand, **columns)

    assert_same_bits(octavo.matmul(viewed(case.a), viewed(case.b)), case.expected(torch.bfloat16))


def test_leading_axes(device):
    case = Product(12, 32, 128, device, per_channel=True)
    want = case.expected(torch.bfloat16).view(3, 4, 32).transpose(0, 1)
    parts = (x.unflatten(0, (3, 4)).transpose(0, 1) for x in vars(case.a).values())
    assert_same_bits(octavo.matmul(octavo.Int8Rows(*parts), case.b), want)


def test_a_lone_row_with_a_lone_scale(device):
    case = Product(1, 32, 128, device)
    a = octavo.Int8Rows(case.a.codes[0], case.a.scales[0])
    assert_same_bits(octavo.matmul(a, case.b), case.expected(torch.bfloat16)[0])


@pytest.mark.parametrize(("code", "zero_point", "step"), [(0, 8, 16), (1, 0, 127)])
def test_the_largest_sums_fit(backend_device, code, zero_point, step):
    k = 131_071

    def filled(shape, value, dtype=torch.int8):
        return torch.full(shape, value, dtype=dtype, device=backend_device)

    one = filled((1,), 1, torch.float32)
    groups = (1, 1024)
    b = octavo.pack_int4(
        filled((1, k), code), filled(groups, zero_point), one, filled(groups, step)
    )
    a = octavo.Int8Rows(filled((1, k + 1), -128)[:, :k], one)
    want = filled((1, 1), -128 * (code - zero_point) * step * k, torch.float32)
    for plan in all_plans(a, b):
        assert torch.equal(plan.run(a, b, torch.zeros_like(want)), want), plan.description


def test_any_valid_group_scale_decodes(backend_device):
    """Negative and large ones too, though the quantiser makes neither."""
    steps = torch.arange(-128, 128, device=backend_device)[:, None]
    case = Product(3, 256, 128, backend_device)
    codes = case.plain[0].clamp(max=(127 // steps.abs().clamp(min=1)).to(torch.uint8))
    case.plain = (codes, torch.zeros_like(steps), case.plain[2], steps)
    assert_same_bits(
        octavo.matmul(case.a, octavo.pack_int4(*case.plain)), case.expected(torch.bfloat16)
    )


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("shape", [(300,), (7, 300), (2, 3, 300), (0, 300)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_quantises_then_multiplies(backend_device, group_size, shape, dtype):
    weight = torch.randn(50, 300, device=backend_device)
    x, bias = torch.randn(shape, device=backend_device).to(dtype), weight[:, 0]
    w = octavo.quantize_int4(weight, group_size)
    got = octavo.linear(x, w, bias)
    assert_same_bits(
        got, octavo.matmul(octavo.quantize_int8(x, sums=True), w, bias, out_dtype=dtype)
    )
    exact = x.float() @ weight.T + bias
    assert (got - exact).norm() <= 0.15 * exact.norm()


@pytest.mark.gpu
def test_linear_takes_a_tall_input_in_batches():
    x = torch.randn(9000, 4096, dtype=torch.bfloat16, device="cuda")
    w = octavo.quantize_int4(x[:64], None)
    torch.cuda.reset_peak_memory_stats()
    got = octavo.linear(x, w)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 32e6
    assert_same_bits(got, octavo.matmul(octavo.quantize_int8(x, sums=True), w))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 300])
def test_a_graph_of_layers_reads_what_each_wrote(m):
    x = torch.randn(m, 2048, device="cuda")
    weights = [octavo.quantize_int4(torch.randn(2048, 2048, device="cuda") / 45) for _ in range(6)]

    def chain(pause):
        y = x
        for weight in weights:
            y = octavo.linear(y, weight, y[0])
            pause()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    x.normal_()
    graph.replay()
    assert_same_bits(replayed, chain(torch.cuda.synchronize))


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
