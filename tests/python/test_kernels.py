"""Runs every GPU kernel through each of its branches. `make sanitize-gpu` runs this file."""

import itertools
import math

import pytest
import torch

import octavo
from cases import Case, map_tensors, released
from experts import INTEGER_STACKS, LAYOUTS, STACKS, Grouped, Integers, Layer, Unquantised
from formats import FORMATS, KINDS, NAMED, ROWS, Blocks, Data, Row, over
from octavo._plans import all_plans
from plans import AWKWARD_SHAPES, assert_no_complaints, assert_plans_are_right, extremes, quantizes
from support import FLOATS, FP8, assert_same_bits, embed, transposed, with_aligned_scales


@pytest.fixture
def select(request):
    return extremes if request.config.getoption("few_plans") else list


@pytest.mark.usefixtures("gpu_backend")
@over(ROWS, lambda row: row.inputs != torch.float32)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    list(zip(AWKWARD_SHAPES, itertools.cycle(reversed(FLOATS)))),
    ids=lambda each: "-".join(map(str, each)) if isinstance(each, tuple) else str(each)[6:],
)
def test_every_plan_is_exact(shape, dtype, row, select):
    *sizes, max_sms = shape
    case = Case(row, *sizes, "cuda", bias=dtype, scale_dtype=dtype)
    if row.inputs == FP8:
        case.a = with_aligned_scales(case.a)
    if max_sms and case.b.scales.dim() == 2:  # As `quantize_weight` lays them out.
        case.b = map_tensors(case.b, transposed, "scales")
    assert_plans_are_right(case, select(case.plans(max_sms=max_sms)), dtype)


@pytest.mark.usefixtures("gpu_backend")
@over(ROWS, lambda row: row.inputs == FP8 and not row.format.has_records)
@pytest.mark.parametrize("shape", [AWKWARD_SHAPES[i] for i in (0, 3, 4)], ids=str)
def test_every_kernel_adds_to_its_output(shape, row):
    m, n, k, max_sms = shape
    case, c = Case(row, m, n, k, "cuda"), torch.randn(m, n, device="cuda").bfloat16()
    want = (case.expected().float() + c).bfloat16()

    def complaint_of(plan):
        out = c.clone()
        return None if torch.equal(plan.run(case.a, case.b, out, c=out), want) else "it is wrong"

    assert_no_complaints(extremes(case.plans(max_sms=max_sms)), complaint_of)


@pytest.mark.gpu
@over([*KINDS, Row(Blocks(FP8, (48, 100)), FP8)])
def test_the_slow_kernel(row):
    case = Case(row, 70, 67, 301, "cuda", bias=torch.bfloat16)
    case.b = map_tensors(case.b, lambda codes: embed(codes, offset=1), "codes")
    assert_plans_are_right(case, case.plans(max_sms=3))


@pytest.mark.usefixtures("gpu_backend")
def test_a_scale_of_zero(select):
    """On sm80 it makes one tile start again, between two that do not."""
    case = Case(NAMED["fp8-128x128-by-fp8"], 264, 64, 384, "cuda")
    case.a.scales[130, 1] = 0
    assert_plans_are_right(case, select(case.plans(max_sms=1)))


@pytest.mark.parametrize(
    "gpu_backend", [pytest.param("sm80", marks=pytest.mark.gpu)], indirect=True
)
@over([*(Row(Blocks(FP8, (rows, 128)), FP8) for rows in (96, 48)), NAMED["qserve-group-by-int8"]])
def test_a_second_launch_takes_the_last_channels(gpu_backend, row, select):
    """They start inside a block of scales."""
    case = Case(row, 130, 552, 256, "cuda", bias=torch.bfloat16)
    plans = [plan for plan in case.plans(max_sms=4) if "the last 40" in plan.description]
    assert_plans_are_right(case, select(plans), torch.bfloat16)


@pytest.mark.hopper
@over(FORMATS, lambda format: format.takes_bytes)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_matmul_that_quantizes_a_lone_token(format, dtype, select):
    """It gives the very bits that the quantiser and some plan of the plain matmul give."""
    shapes = [
        (64, 16, 0),  # Most threads have no values.
        (200, 16528, 0),  # K is split and ends short, and a row's scale takes two rounds of loads.
        (200, 5136, 2),  # Laps of the ring.
        (9000, 272, 0),  # Few stages.
    ]
    ran = 0
    for n, k, max_sms in shapes:
        case = Case(Row(format, format.byte_type), 1, n, k, "cuda", Data.RANDOM, bias=dtype)
        x = torch.randn(1, k, device="cuda").to(dtype)
        x[0, -1] = -9
        offered = all_plans(x, case.b, max_sms=max_sms)
        if plans := [plan for plan in offered if quantizes(plan.description)]:
            _assert_quantizes_like_the_quantizer(case, x, select(plans))
            ran += 1
    if ran == 0 and not format.fuses:
        pytest.skip("no kernel of this format quantises")
    assert ran >= 2, f"only {ran} of {shapes} have a plan that quantises"


def _assert_quantizes_like_the_quantizer(case, x, plans):
    def result(plan, a):
        out = torch.full((1, case.b.shape[0]), math.nan, device="cuda")
        return plan.run(a, case.b, out, case.bias)

    case.a = case.quantize(x)
    judge = case.judge(torch.float32)
    twins = [] if case.is_exact else [result(plan, case.a) for plan in case.plans()]

    def complaint_of(plan):
        got = result(plan, x)
        has_twin = case.is_exact or bool((torch.cat(twins) == got).all(1).any())
        return judge(got) or (None if has_twin else "no plan of the plain matmul gives these bits")

    assert_no_complaints(plans, complaint_of)


@pytest.mark.hopper
@over(FORMATS, lambda format: format.fuses)
def test_a_lone_token_is_left_to_the_matmul_to_quantize(format):
    weight = released(format.draw(4096, 4096, "cuda", Data.EXACT, torch.float16))
    x = torch.zeros(1, 4096, dtype=torch.bfloat16, device="cuda")
    assert quantizes(octavo.explain_matmul(x, weight))


def _assert_exact_on_the_host(case, dtype, **options):
    assert torch.equal(case.run(dtype, **options).cpu(), case.expected().cpu().to(dtype))


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("block", [(128, 128), (1, 128), (64, 64), (32, 32), (1, 4096)])
@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype", "max_sms"),
    [
        ([1, 0, 13, 30, 50, 70, 260, 3], 200, 400, torch.bfloat16, 4),  # Every shape, in pairs.
        ([1] * 20 + [100, 20], 131, 128, torch.float32, 2),  # Laps of the queue; no TMA out.
        ([2, 0, 150], 72, 1424, torch.float16, 2),  # No pairs, laps of the ring, scales by TMA.
        ([40, 3, 0], 256, 3088, torch.bfloat16, 12),  # K is split.
    ],
)
def test_grouped_matmul(counts, n, k, dtype, max_sms, block):
    _assert_exact_on_the_host(Grouped(counts, n, k, "cuda", block=block), dtype, max_sms=max_sms)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_grouped_matmul_of_unquantised_rows(stack, dtype):
    """The mean count decides which tile runs."""
    for counts in ([1, 0, 13, 3], [30, 0, 50], [70, 40], [260, 3]):
        case = Unquantised(counts, 136, 1040, "cuda", stack, dtype=dtype)
        _assert_exact_on_the_host(case, dtype, max_sms=4)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("stack", INTEGER_STACKS)
def test_grouped_matmul_of_int8_rows(stack):
    """The mean count decides which tile runs. Only the slow kernel reads rows of 1,001 bytes."""
    for counts, k in [
        ([1, 0, 13, 3], 1040),
        ([30, 0, 50], 1040),
        ([260, 3], 1040),
        ([70, 2], 1001),
    ]:
        case = Integers(counts, 136, k, "cuda", stack)
        assert ("slow path" in case.explain()) == (k == 1001)
        _assert_exact_on_the_host(case, torch.bfloat16, max_sms=4)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("k", [128, 101])
def test_grouped_layouts(layout, k):
    case = Grouped([130] + [0] * 40 + [1], 64, k, "cuda", layout)
    _assert_exact_on_the_host(case, torch.bfloat16, max_sms=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("width", "block"), [(400, 128), (2000, None), (960, 96), (301, 128)])
def test_fused_quantizers(width, block, dtype):
    x, counts = torch.randn(2, 3, 2 * width).to(dtype), torch.tensor([3, 3])

    def steps(device):
        gate_up, weight = x.to(device), x[0, 0, :width].to(device)
        residual = gate_up[..., :width].clone()
        return [
            octavo.silu_mul_quantize(gate_up, block, counts=counts.to(device), limit=2.0),
            octavo.rms_norm_quantize(gate_up[..., width:], weight, block, residual=residual),
            residual,
        ]

    for got, want in zip(steps("cuda"), steps("cpu"), strict=True):
        assert_same_bits(got, want)


def _fused_layer(stack, dtype, gate, **sizes):
    """K ends short in both products, and so do the tiles of channels."""
    bias = None if gate == "swiglu" else dtype
    sizes = {"hidden": 592, "width": 208, "experts": 11} | sizes
    return Layer(0, "cuda", **sizes, stack=stack, gate=gate, bias=bias, dtype=dtype)


@pytest.mark.parametrize("stack", [(128, 128), (32, 32), *STACKS], ids=str)
def test_streamed_moe(gpu_backend, stack):
    is_promised = isinstance(stack, tuple)
    if gpu_backend == "sm80" and (is_promised or stack.startswith("fp8")):
        pytest.skip("sm80 runs FP8 experts in steps")
    # One SM takes several rounds, and an expert has several groups.
    for tokens, max_sms, dtype, gate in [
        (1, None, torch.bfloat16, "swiglu"),
        (16, 1, torch.float16, "gpt-oss"),
        (5, 7, torch.bfloat16, "relu2"),
    ]:
        block = {"block": stack} if is_promised else {}
        layer = _fused_layer(None if is_promised else stack, dtype, gate, **block)
        layer.draw(min(tokens, 8) if stack == (128, 128) else tokens, 9, dtype)  # More are tiled.
        assert layer.way() == "streamed"
        layer.check(first_expert=1, max_sms=max_sms)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("stack", "inputs", "dtype"),
    [
        (None, None, torch.bfloat16),
        ("fp8-channel", None, torch.float16),
        ("int4-128", "none", torch.bfloat16),
        ("int4-32", "none", torch.float16),
        ("mxfp4", "none", torch.bfloat16),
        ("nvfp4", "none", torch.bfloat16),
        ("int4-128", "fp8", torch.float16),
        ("mxfp4", "fp8", torch.bfloat16),
    ],
    ids=str,
)
def test_tiled_moe(stack, inputs, dtype):
    """Each width of tile has an expert, and one has several groups. Expert 11 may not be local."""
    counts = torch.tensor([*range(13, 160, 16), 352, 28])
    ids = torch.arange(12).repeat_interleave(counts)[torch.randperm(1230)].view(-1, 3)
    for gate, max_sms, experts in [("swiglu", 2, 12), ("gpt-oss", None, 11), ("relu2", 5, 11)]:
        layer = _fused_layer(stack, dtype, gate, experts=experts)
        layer.draw(len(ids), 3, dtype)
        layer.ids = ids.cuda()
        assert layer.way(input_format=inputs) == "tiled"
        layer.check(input_format=inputs, max_sms=max_sms)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [(140, 128), (3, 67)])
@pytest.mark.parametrize("stack", [None, "qserve-128"])
def test_moe_in_steps(tokens, hidden, stack):
    for dtype, gate in zip(FLOATS, ("gpt-oss", "swiglu", "relu2"), strict=True):
        sizes = {"hidden": hidden, "width": hidden, "choices": 9}
        layer = Layer(tokens, "cuda", **sizes, dtype=dtype, stack=stack, gate=gate, bias=dtype)
        layer.check(first_expert=1, max_sms=4, combine=False)
        layer.check(input_format="none", weights_on_input=True, combine=False)
    layer.x = octavo.quantize(layer.x)
    layer.check(expert_map=torch.tensor([2, -1, 0], device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((17, 328), 128),
        ((9, 960), 96),
        ((3, 1368), None),
        ((5, 301), 128),
        ((130, 136), (128, 128)),
    ],
)
def test_quantizers(shape, block, dtype):
    x = torch.randn(shape).to(dtype)
    got, want = octavo.quantize(x.cuda(), block), octavo.quantize(x, block)
    assert_same_bits(got, want)
    assert_same_bits(octavo.dequantize(got, dtype), octavo.dequantize(want, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [400, 8208, 301])
def test_int8_quantizers(width, dtype):
    x = torch.randn(2, 2 * width).to(dtype)

    def steps(device):
        gate_up = x.to(device)
        gate, up = gate_up.chunk(2, 1)
        return [
            octavo.quantize_int8(gate, sums=True),
            octavo.silu_mul_quantize_int8(gate_up, sums=True),
            octavo.rms_norm_quantize_int8(gate, up[0], residual=up.clone(), sums=True),
        ]

    for got, want in zip(steps("cuda"), steps("cpu"), strict=True):
        assert all(
            map(torch.equal, (part.cpu() for part in vars(got).values()), vars(want).values())
        )
