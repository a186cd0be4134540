"""What only FP8 by FP8 does: scales in blocks of any size, on both operands."""

import pytest
import torch

import octavo
from cases import Case
from formats import Blocks, Row
from octavo import QuantizedTensor
from support import FP8, assert_exact, assert_same_bits, integers, normals, operands, rows_of


def ones(rows, cols, scales, block, device):
    codes = torch.ones(rows, cols, device=device).to(FP8)
    return QuantizedTensor(codes, torch.tensor(scales, dtype=torch.float32, device=device), block)


@pytest.mark.parametrize(
    ("k", "block", "a_scales", "b_scales", "want"),
    [
        (128, (128, 64), [1, 3], [1, 1], 256),
        (64, (128, 32), [1, 8], [1, 1], 288),
        (128, (128, 128), [1], [0.75], 96),
    ],
)
def test_each_block_gets_its_own_scale_as_given(backend_device, k, block, a_scales, b_scales, want):
    a = ones(1, k, [a_scales], block[1], backend_device)
    b = ones(1, k, [b_scales], block, backend_device)
    assert octavo.matmul(a, b).item() == want


def test_block_rows_apply_to_the_weights_alone(backend_device):
    a = ones(256, 128, [[2]] * 128 + [[4]] * 128, 128, backend_device)
    b = ones(128, 128, [[1], [2]], (64, 128), backend_device)
    out = octavo.matmul(a, b)
    assert out[[0, 0, 128, 128], [0, 64, 0, 64]].tolist() == [256, 512, 512, 1024]


TENSOR_CORE_BLOCKS = [(128, 32), (200, 656)]  # Beside those in the table of formats.


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize("block", [*TENSOR_CORE_BLOCKS, (48, 96), (5, 7), (128, 1), (999, 999)])
def test_any_block(backend_device, block, m):
    a, b = operands(m, 200, 656, backend_device, block)
    assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)


@pytest.mark.parametrize("m", [5, 270])
@pytest.mark.parametrize("block_rows", [3, 128, 270])
def test_activation_blocks_may_span_rows(backend_device, block_rows, m):
    a = integers(m, 256, (block_rows, 128), backend_device)
    b = integers(40, 256, (128, 128), backend_device)
    assert_exact(octavo.matmul(a, b), a, b)


@pytest.mark.parametrize("block", TENSOR_CORE_BLOCKS)
def test_common_blocks_take_the_tuned_path(gpu_backend, block):
    assert octavo.explain_matmul(*operands(3, 200, 656, "cuda", block)).startswith(gpu_backend)


@pytest.mark.usefixtures("gpu_backend")
def test_the_plan_says_why_it_is_slow():
    assert "rows of a are not" in octavo.explain_matmul(*operands(3, 8, 300, "cuda"))
    assert "multiple of 32" in octavo.explain_matmul(*operands(3, 8, 256, "cuda", (8, 8)))


def test_shards_that_share_a_scale_add_up(backend_device):
    a, b = operands(5, 136, 128, backend_device)

    def shard(x, columns):
        return QuantizedTensor(x.codes[:, columns], x.scales, x.block)

    halves = [
        octavo.matmul(shard(a, columns), shard(b, columns), out_dtype=torch.float32)
        for columns in (slice(0, 64), slice(64, 128))
    ]
    assert_exact(halves[0] + halves[1], a, b)


@pytest.mark.parametrize("n", [1, 256])
@pytest.mark.parametrize("place", range(4))
def test_every_input_code_multiplies_as_its_value(backend_device, n, place):
    case = Case(Row(Blocks(FP8, (1, 32)), FP8), 256, n, 32, backend_device)
    case.a.codes.view(torch.uint8).zero_()[:, place] = torch.arange(256)
    case.check(case.run())


@pytest.mark.parametrize("exponents", [(-63, -63), (58, 58), (120, -120), (-120, 120)])
def test_scales_at_the_ends_of_their_range(backend_device, exponents):
    a, b = (ones(3, 256, [[2.0**each] * 2] * 3, 128, backend_device) for each in exponents)
    assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)


def test_the_least_sums_that_every_back_end_keeps_precise(backend_device):
    a, b = (ones(1, 32, [[scale]], 32, backend_device) for scale in (1.3 * 2**-60, 2**-55))
    assert octavo.matmul(a, b, out_dtype=torch.float32).item() == pytest.approx(
        1.3 * 2**-110, rel=1e-6, abs=0
    )


def test_batch_invariant_rows_do_not_depend_on_the_height_of_their_blocks(backend_device):
    a, b = operands(3, 64, 1040, backend_device, make=normals)
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    want = octavo.matmul(rows_of(a, slice(1)), b, **options)[0]
    for height in (2, 3):
        tall = QuantizedTensor(a.codes, a.scales[: 4 - height], (height, 128))
        assert_same_bits(octavo.matmul(tall, b, **options)[0], want)
