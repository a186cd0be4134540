"""Inputs on which other 4-bit kernels have gone wrong. The results were worked out by hand."""

import pytest
import torch

import octavo
from octavo.parallel import shard
from support import E2M1, FP8, constant_weight, nibbles

HALVES = [torch.bfloat16, torch.float16]
ONE, SIX = E2M1.index(1), E2M1.index(6)


def assert_gives(weight, want, row=None):
    """For one row and for several, in both 16-bit types. By default the inputs are ones."""
    row = torch.ones(weight.shape[1]) if row is None else row
    for dtype in HALVES:
        for m in (1, 2, 64):
            x = row.to(weight.device, dtype).repeat(m, 1)
            got = octavo.linear(x, weight, out_dtype=torch.float32)
            assert got.tolist() == [want] * m, octavo.explain_matmul(x, weight)


@pytest.mark.parametrize(("groups", "size", "want"), [(129, 128, 16896), (33, 32, 1152)])
def test_late_groups_have_their_scales(backend_device, groups, size, want):
    scales = [[1] * (groups - 1) + [4]]
    assert_gives(constant_weight("int4", 9, groups * size, scales, backend_device, size), [want])


def test_zeros_at_both_ends_of_their_range(backend_device):
    zeros = [[each] for each in (0, 15, 0, 1, 8, 0, 15, 7)]
    weight = constant_weight("int4", 3, 128, [[1]] * 8, backend_device, zeros=zeros)
    assert_gives(weight, [384, -1536, 384, 256, -640, 384, -1536, -512])


def test_nibbles_are_offset_and_not_signed(backend_device):
    weight = constant_weight("int4", 7, 128, [[1]], backend_device)
    assert_gives(weight, [-128])
    x = torch.ones(300, 128, dtype=torch.bfloat16, device=backend_device)
    assert "inputs=bf16" in octavo.explain_matmul(x, weight)


def test_g_idx_holds_in_a_whole_weight_and_in_its_shards(backend_device):
    weight = constant_weight("int4", 9, 256, [[1, 3]], backend_device, 128, g_idx=[0, 1] * 128)
    even = torch.tensor([1.0, 0.0] * 128)
    assert_gives(weight, [128], even)
    for rank in range(2):
        assert_gives(shard(weight, 1, rank, 2), [64], even[:128])


@pytest.mark.parametrize("filler", [0, -1])
def test_g_idx_may_be_a_placeholder(backend_device, filler):
    assert_gives(
        constant_weight("int4", 9, 128, [[1]], backend_device, g_idx=[filler] * 128), [128]
    )
    assert_gives(
        constant_weight("int4", 9, 256, [[1, 3]], backend_device, 128, g_idx=[filler] * 256), [512]
    )


def test_a_shard_cuts_a_group(backend_device):
    weight = constant_weight("int4", 9, 384, [[1, 2, 4]], backend_device, 128)
    for rank, want in enumerate([256, 640]):
        assert_gives(shard(weight, 1, rank, 2), [want])


@pytest.mark.parametrize(("k", "want"), [(704, 1152), (4304, 4864)])
def test_a_short_last_group_has_its_scale_and_zero(backend_device, k, want):
    scales, zeros = [[1] * (k // 128) + [2]], [[8] * (k // 128) + [5]]
    assert_gives(constant_weight("int4", 9, k, scales, backend_device, 128, zeros=zeros), [want])


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_gate_and_up_are_sharded_each_by_itself(backend_device, ranks):
    gate_up = constant_weight("int4", 9, 32, [[[1]] * 704 + [[1 / 32]] * 704], backend_device)
    down = constant_weight("int4", 9, 704, [[[1] * 6] * 32], backend_device, 128)
    x = torch.ones(1, 32, dtype=torch.float16, device=backend_device)
    routing = torch.zeros_like(x[:, :1], dtype=torch.int32), x[:, :1]
    for rank in range(ranks):
        shares = shard(gate_up, 1, rank, ranks, parts=2), shard(down, 2, rank, ranks)
        assert octavo.moe(x, *routing, *shares).tolist() == [[22528 / ranks] * 32]


def test_padding_stays_out_of_a_hidden_size_of_2880(backend_device):
    gate_up = constant_weight("mxfp4", ONE, 2880, [[[121] * 90] * 64], backend_device)
    down = constant_weight("mxfp4", ONE, 32, [[[117]] * 2880], backend_device)
    x = torch.ones(3, 2880, dtype=torch.float16, device=backend_device)
    got = octavo.moe(x, torch.zeros_like(x[:, :1], dtype=torch.int32), x[:, :1], gate_up, down)
    assert got.tolist() == [[45 * 45 / 32] * 2880] * 3


def test_fused_matrices_keep_their_own_global_scales(backend_device):
    assert_gives(
        constant_weight("nvfp4", ONE, 16, [[0x38]] * 2, backend_device, global_scale=[2, 0.5]),
        [32, 8],
    )


def test_every_nvfp4_scale_subnormal_ones_too(backend_device):
    weight = constant_weight(
        "nvfp4", SIX, 16, [[byte] for byte in range(127)], backend_device, global_scale=1
    )
    want = 96 * torch.arange(127, dtype=torch.uint8).view(FP8).double()
    assert want[1] == 0.1875
    assert_gives(weight, want.tolist())


def test_mxfp4_scales_beyond_the_range_of_fp16(backend_device):
    weight = constant_weight("mxfp4", ONE, 32, [[103], [120], [134], [20], [230]], backend_device)
    assert_gives(weight, [2**-19, 0.25, 4096, 2**-102, 2**108])


def test_a_sum_is_not_narrowed_before_its_global_scale(backend_device):
    weight = constant_weight("nvfp4", SIX, 128, [[0x7E] * 8], backend_device, global_scale=2**-10)
    x = torch.ones(128, dtype=torch.float16, device=backend_device)
    assert octavo.linear(x, weight).tolist() == [336]


def test_fp8_inputs_keep_their_scales_and_round_no_weight(backend_device):
    weight = constant_weight("int4", 15, 256, [[1, 1.0625]], backend_device, 128)
    for m in (0, 2, 200):
        scales = torch.tensor([[2.0], [8.0]], device=backend_device).repeat(m // 2, 1)
        a = octavo.QuantizedTensor(torch.ones(m, 256, device=backend_device).to(FP8), scales, None)
        assert torch.equal(octavo.matmul(a, weight, out_dtype=torch.float32), 1848 * scales)
        assert octavo.matmul(a, weight).dtype == torch.bfloat16


def test_fp8_inputs_by_mxfp4_scales_near_and_far_apart(backend_device):
    """Only the last group counts, and FP8 cannot hold it beside the first if they are far apart."""
    x = (torch.arange(128, device=backend_device) >= 96).float().repeat(200, 1)
    a = octavo.QuantizedTensor(x.to(FP8), torch.ones_like(x[:, :1]), None)
    for gap in (11, 12, 40):
        weight = constant_weight(
            "mxfp4", E2M1.index(0.5), 128, [[127] * 3 + [127 - gap]], backend_device
        )
        assert (octavo.matmul(a, weight, out_dtype=torch.float32) == 16 * 2.0**-gap).all()


def test_a_dormant_expert_does_not_poison_its_token(backend_device):
    gate_up = constant_weight(
        "int4", 9, 128, [[[1 / 4]] * 256, [[2**-69]] * 256], backend_device, dtype=torch.float32
    )
    down = constant_weight("int4", 9, 128, [[[2**-16]] * 128] * 2, backend_device)
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=backend_device)
    ids = torch.tensor([[0, 1]], device=backend_device)
    got = octavo.moe(x, ids, x[:, :2] / 2, gate_up, down, input_format="fp8")
    assert got.tolist() == [[1] * 128]


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_every_code_in_every_place(backend_device, format):
    codes = (torch.arange(16)[:, None] + torch.arange(128)) % 16
    scales = {"int4": torch.ones(16, 1), "mxfp4": torch.full((16, 4), 127).byte()}
    scales["nvfp4"] = torch.ones(16, 8).to(FP8)
    one = 1 if format == "nvfp4" else None
    weight = octavo.Weight(format, nibbles(codes), scales[format], global_scale=one)
    want = codes - 8 if format == "int4" else torch.tensor(E2M1)[codes]
    for dtype in HALVES:
        identity = torch.eye(128, dtype=dtype, device=backend_device)
        assert octavo.linear(identity, weight.to(backend_device)).T.tolist() == want.tolist()


def test_a_nan_scale_stays_in_its_channel(backend_device):
    x = torch.ones(3, 256, dtype=torch.bfloat16, device=backend_device)
    for weight in (
        constant_weight("int4", 9, 256, [[1, 1], [1, torch.nan], [1, 1]], backend_device, 128),
        constant_weight(
            "nvfp4", ONE, 256, [[0x38] * 16] * 3, backend_device, global_scale=[1, torch.nan, 1]
        ),
    ):
        assert octavo.linear(x, weight).nan_to_num(-1).tolist() == [[256, -1, 256]] * 3
