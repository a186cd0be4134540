"""Every plan that the cost model could choose, at full size and with extreme values."""

import math

import pytest
import torch

from cases import Case, map_tensors
from formats import KINDS, NAMED, ROWS, TYPE_NAMES, Blocks, Data, Row, over
from octavo._plans import all_plans
from plans import (
    AWKWARD_SHAPES,
    assert_no_complaints,
    assert_plans_are_right,
    blocks,
    extremes,
    is_sliced,
    splits,
    tile,
)
from support import FP8, transposed, with_aligned_scales

over_tuned_rows = over(ROWS, lambda row: row.is_tuned)
over_tuned_kinds = over(KINDS, lambda row: row.is_tuned)


@pytest.mark.usefixtures("gpu_backend")
@over_tuned_rows
def test_the_awkward_shapes_reach_every_kernel(row):
    def kernel(plan):
        """An sm80 kernel may take tiles of any width."""
        backend, (tokens, channels) = plan.description.split()[0], tile(plan.description)
        sm90_shape = backend == "sm90" and (channels, is_sliced(plan.description))
        return backend, tokens, sm90_shape, splits(plan.description) > 1

    reached, most_tiles_a_block = set(), 0
    for m, n, k, max_sms in AWKWARD_SHAPES:
        for plan in Case(row, m, n, k, "cuda").plans(max_sms=max_sms):
            reached.add(kernel(plan))
            tokens, channels = tile(plan.description)
            tiles = math.ceil(m / tokens) * math.ceil(n / channels)
            most_tiles_a_block = max(most_tiles_a_block, tiles / blocks(plan.description))
    assert most_tiles_a_block >= 3
    assert any(is_split for *_, is_split in reached)

    missed = {}
    for n in (512, 8192):
        case = Case(row, 4096, n, 4096, "cuda")
        for m in (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096):
            for plan in case.with_inputs(lambda x, m=m: x[:m]).plans():
                if kernel(plan) not in reached:
                    missed.setdefault(kernel(plan), f"{m} x {n} x 4096: {plan.description}")
    assert not missed, "\n".join(["No awkward shape reaches:", *missed.values()])


@pytest.mark.usefixtures("gpu_backend")
@over_tuned_rows
@pytest.mark.parametrize(
    "shape", [(1, 8, 16), (33, 4104, 4224), (1100, 2600, 128), (2100, 2600, 2176)], ids=str
)
def test_plans_at_size(shape, row):
    case = Case(row, *shape, "cuda", bias=torch.float32 if row.has_exact_sums else None)
    assert_plans_are_right(case, extremes(case.plans()), torch.bfloat16, guarded=True)


@pytest.mark.usefixtures("gpu_backend")
@over(KINDS, lambda row: row.is_quantized)
@pytest.mark.parametrize("m", [1, 70])
def test_a_layer_weighs_plans_for_both_types_of_input(row, m):
    """Their results differ, as only some see quantised inputs."""
    plain = Case(Row(row.format, torch.bfloat16), m, 200, 528, "cuda", Data.RANDOM)
    quantized = Case(row, m, 200, 528, "cuda", Data.RANDOM)
    x, weight = plain.a, plain.b
    quantized.b = weight
    quantized.a = quantized.quantize(x)
    judges = {case.row.operands: case.judge(torch.float32) for case in (plain, quantized)}
    plans = all_plans(x, weight, input_format=TYPE_NAMES[row.inputs])

    def complaint_of(plan):
        (judge,) = (judges[each] for each in judges if each in plan.description)
        return judge(plan.run(x, weight, torch.full((m, 200), math.nan, device="cuda")))

    assert_no_complaints(extremes(plans), complaint_of)
    assert all(any(each in plan.description for plan in plans) for each in judges)


@pytest.mark.hopper
@over(ROWS, lambda row: row.is_tuned and not row.format.scales_once and row.inputs != torch.float16)
def test_scales_keep_in_step_over_many_tiles(row):
    """How many slots of scales a ring needs depends on K, and their layout on who loads them."""
    for steps in (1, 2, 3, 5, 8, 9, 17):
        case = Case(row, 700, 648, 128 * steps, "cuda", bias=torch.bfloat16)
        assert_plans_are_right(case, extremes(case.plans(max_sms=4)), torch.float16)
        case.b = map_tensors(case.b, transposed, "scales")
        if row.is_quantized:
            case.a = with_aligned_scales(case.a)
        assert_plans_are_right(case, extremes(case.plans(max_sms=4)), torch.float16)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("side", ["a", "b", "both"])
@pytest.mark.parametrize(
    "scales",
    [
        [2**5, 2**-43, 2**5, 2**-43],  # The most that sm80 rescales its sums between.
        [2**-43, 2**5, 2**-43, 2**5],
        [2**-50, 2**50, 2**-50, 2**50],
        [0, 1, 1, 1],
        [1, 0, 1, 0],
        [-1, 3, -0.5, 1],
        [1, 1, torch.nan, 1],
    ],
)
def test_fp8_scales_may_differ_by_any_factor(scales, side):
    case = Case(NAMED["fp8-128x128-by-fp8"], 260, 520, 512, "cuda", Data.RANDOM)
    if side != "b":
        case.a.scales[200] = torch.tensor(scales)
    if side != "a":
        case.b.scales[3] = torch.tensor(scales)
    case.a.codes.view(torch.uint8)[5, 300] = case.b.codes.view(torch.uint8)[9, 130] = 0x7F
    assert_plans_are_right(case, extremes(case.plans()))


@pytest.mark.usefixtures("gpu_backend")
@over(ROWS, lambda row: row.is_tuned and not row.is_quantized)
def test_scales_beyond_the_range_of_the_inputs(row):
    for factors in ([2.0**20, 1], [2.0**-30], [-1, 0, 2.0**30]):
        case = Case(row, 70, 136, 1040, "cuda", Data.RANDOM)
        case.rescale(factors)
        assert_plans_are_right(case, extremes(case.plans()))


@pytest.mark.usefixtures("gpu_backend")
@over_tuned_kinds
def test_long_positive_sums_keep_the_bound(row):
    case = Case(row, 16, 128, 32768, "cuda", Data.POSITIVE)
    assert_plans_are_right(case, extremes(case.plans()))


@pytest.mark.usefixtures("gpu_backend")
def test_one_scale_for_all_of_k_does_not_drift():
    case = Case(Row(Blocks(FP8, (128, None)), FP8), 64, 128, 32768, "cuda")
    case.a.scales.uniform_(0.5, 1)
    case.a.codes.view(torch.uint8)[:, :-128] = 0  # What remains is taken first on sm80.
    want = case.expected().float()

    def complaint_of(plan):
        got = plan.run(case.a, case.b, torch.empty_like(want))
        return not torch.allclose(got, want, rtol=1e-6, atol=0) and "it is off by more than 1e-6"

    assert_no_complaints(case.plans(), complaint_of)


@pytest.mark.usefixtures("gpu_backend")
@over_tuned_rows
def test_batch_invariant_plans_agree(row):
    case = Case(row, 300, 520, 2048, "cuda", Data.RANDOM, bias=torch.float32)
    want = case.run(batch_invariant=True)
    tiles = set()
    for m in (1, 20, 70, 300):
        part = case.with_inputs(lambda x, m=m: x[:m])
        plans = extremes(part.plans(batch_invariant=True))
        tiles |= {tile(plan.description) for plan in plans}

        def complaint_of(plan, part=part, want=want[:m]):
            got = plan.run(part.a, part.b, torch.empty_like(want), part.bias)
            return not torch.equal(got, want) and "its bits are not those of the whole batch"

        assert_no_complaints(plans, complaint_of)
    assert len(tiles) > 1
