"""Every plan that the cost model could choose, at sizes that fill the GPU."""

import pytest
import torch

from octavo._plans import all_plans
from support import (
    GuardedOutput,
    assert_same_bits,
    error_bound,
    integer_bias,
    magnitudes,
    normals,
    operands,
    product,
    with_aligned_scales,
)

BLOCKS = [(128, 128), (1, 128), (64, 64), (32, 32)]


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 8, 16), (33, 4104, 4224), (1100, 2600, 128), (2100, 2600, 2176)]
)
def test_every_plan_at_size(m, n, k, block):
    a, b = operands(m, n, k, "cuda", block)
    want = product(a, b).bfloat16()
    for plan in all_plans(a, b):
        out = GuardedOutput(m, n, torch.bfloat16, "cuda", gap=8)
        assert torch.equal(plan.run(a, b, out.view), want), plan.description
        out.assert_surroundings_untouched()


@pytest.mark.hopper
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("blocks", [1, 2, 3, 5, 8, 9, 17])
def test_scales_keep_in_step_over_many_tiles(blocks, block):
    """How many slots of scales a ring needs depends on K."""
    a, b = operands(1500, 1288, 128 * blocks, "cuda", block)
    bias = integer_bias(1288, "cuda")
    want = product(a, b, bias).half()
    for each in (a, with_aligned_scales(a)):
        for plan in all_plans(each, b, max_sms=4):
            got = plan.run(each, b, torch.full_like(want, torch.nan), bias)
            assert torch.equal(got, want), plan.description


def assert_every_plan_keeps_the_bound(a, b):
    want = product(a, b)
    bound = error_bound(a, b)
    for plan in all_plans(a, b):
        got = plan.run(a, b, torch.empty_like(want, dtype=torch.float32))
        assert torch.equal(got.isnan(), want.isnan()), plan.description
        assert not ((got - want).abs() > bound).any(), plan.description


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
def test_scales_may_differ_by_any_factor(scales, side):
    a, b = operands(260, 520, 512, "cuda", make=normals)
    if side != "b":
        a.scales[200] = torch.tensor(scales)
    if side != "a":
        b.scales[3] = torch.tensor(scales)
    a.codes.view(torch.uint8)[5, 300] = b.codes.view(torch.uint8)[9, 130] = 0x7F
    assert_every_plan_keeps_the_bound(a, b)


@pytest.mark.usefixtures("gpu_backend")
def test_long_positive_sums_keep_the_bound():
    a, b = operands(16, 128, 32768, "cuda", make=normals)
    a, b = magnitudes(a), magnitudes(b)
    assert_every_plan_keeps_the_bound(a, b)


@pytest.mark.usefixtures("gpu_backend")
def test_one_scale_for_all_of_k_does_not_drift():
    a, b = operands(64, 128, 32768, "cuda", (128, 32768))
    a.scales.uniform_(0.5, 1)
    a.codes.view(torch.uint8)[:, :-128] = 0  # What remains is taken first on sm80.
    want = product(a, b).float()
    for plan in all_plans(a, b):
        got = plan.run(a, b, torch.empty_like(want))
        torch.testing.assert_close(got, want, rtol=1e-6, atol=0, msg=plan.description)


@pytest.mark.parametrize("block", BLOCKS)
def test_batch_invariant_plans_agree(gpu_backend, block):
    a, b = operands(300, 520, 2048, "cuda", block, make=normals)
    bias = torch.randn(520, device="cuda")
    plans = all_plans(a, b, batch_invariant=True)
    families = {plan.description.split()[1] for plan in plans}
    assert families == {"sm80": {"pipelined"}, "sm90": {"persistent", "split_k"}}[gpu_backend]
    first, *others = (plan.run(a, b, torch.empty(300, 520, device="cuda"), bias) for plan in plans)
    for other in others:
        assert_same_bits(other, first)
