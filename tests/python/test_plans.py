"""Every plan that the cost model could choose, at sizes that fill the GPU."""

import pytest
import torch

from octavo._plans import all_plans
from support import GuardedOutput, assert_same_bits, normals, operands, product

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
