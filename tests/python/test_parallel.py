import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo
from experts import QSERVE_STACKS, Layer, summed_over_ranks
from formats import FOUR_BIT, Data
from octavo.nn import (
    Fp8Experts,
    Fp8Linear,
    QuantizedExperts,
    QuantizedLinear,
    W4A8Experts,
    W4A8Linear,
)
from octavo.nn._any_experts import experts_of
from octavo.parallel import column_parallel, expert_parallel, row_parallel, shard
from support import assert_exact, assert_same_bits, operands, values


def share_of(x, dim, rank, world_size, parts=1):
    return torch.cat(x.chunk(parts * world_size, dim)[rank::world_size], dim)


@given(
    width=st.sampled_from([1, 24, 96, 128, 192, 576]),
    world_size=st.integers(1, 4),
    parts=st.integers(1, 2),
    dim=st.integers(-3, 2),
    block=st.sampled_from([(128, 128), (1, None), (None, None), (64, 200)]),
    form=st.sampled_from([None, "fp8", "int8"]),
)
def test_8_bit_shares_keep_every_value_and_one_block(
    device, width, world_size, parts, dim, block, form
):
    shape = [2, 130, 140]
    shape[dim] = (2 if dim % 3 == 0 else width) * world_size * parts
    x = torch.randn(shape, device=device)
    whole = octavo.quantize_weight(x, form, group_size=block) if form else octavo.quantize(x, block)
    shares = [shard(whole, dim, rank, world_size, parts=parts) for rank in range(world_size)]
    assert len({each.block for each in shares}) == 1
    for rank, each in enumerate(shares):
        assert_same_bits(
            octavo.dequantize(each),
            share_of(octavo.dequantize(whole), dim, rank, world_size, parts),
        )
        assert type(each) is type(whole)
        experts, n, k = each.shape
        pitch = k + -k % 16 if form and device == "cuda" else k  # A Weight aligns its rows.
        assert each.codes.is_contiguous() or pitch != k
        assert each.codes.untyped_storage().nbytes() == experts * n * pitch


@pytest.mark.parametrize(("width", "block"), [(192, 64), (96, 32), (576, 64), (256, 128)])
def test_shares_that_cut_a_block_add_up_on_the_tuned_path(backend_device, width, block):
    a, b = operands(5, 136, 4 * width, backend_device)
    pairs = [(shard(a, 1, rank, 4), shard(b, 1, rank, 4)) for rank in range(4)]
    assert pairs[1][1].block == (128, block)
    assert "slow" not in octavo.explain_matmul(*pairs[1])
    assert_exact(sum(octavo.matmul(*pair, out_dtype=torch.float32) for pair in pairs), a, b)


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("rank", range(3))
def test_qserves_shares_keep_every_value(device, group_size, rank):
    whole = octavo.quantize_int4(torch.randn(150, 576, device=device), group_size)
    want = octavo.dequantize(whole)
    channels, columns = shard(whole, 0, rank, 3, parts=2), shard(whole, 1, rank, 3)
    for each in (channels, columns):
        each.validate()
    assert_same_bits(octavo.dequantize(channels), share_of(want, 0, rank, 3, 2))
    assert columns.shape[1] == (192, 256, 192)[rank]
    assert_same_bits(octavo.dequantize(columns)[:, -192:], share_of(want, 1, rank, 3))


@settings(max_examples=80)
@given(
    format=st.sampled_from(FOUR_BIT),
    width=st.sampled_from([1, 7, 24, 48, 88, 128, 192]),
    world_size=st.integers(1, 3),
    parts=st.integers(1, 2),
    dim=st.sampled_from([0, 1, 2, -1, -1]),
    order=st.sampled_from([None, None, "shared", "own"]),
    global_axes=st.integers(0, 2),
)
def test_4_bit_shares_keep_every_value(
    device, format, width, world_size, parts, dim, order, global_axes
):
    shape = [2, 9, 140]
    shape[dim] = (1 if dim == 0 else width) * world_size * parts
    stored = format.draw_parts(shape, device, Data.RANDOM)
    if order:
        keys = torch.rand(shape[::2] if order == "own" else shape[2:], device=device)
        stored["g_idx"] = keys.argsort() // stored["block"][1]
    if format.format == "nvfp4":
        stored["global_scale"] = torch.rand(shape[:global_axes], device=device)
    whole = octavo.Weight(**stored)
    for rank in range(world_size):
        share = shard(whole, dim, rank, world_size, parts=parts)
        want = share_of(values(whole), dim, rank, world_size, parts)
        assert torch.equal(values(share), want)
        x = torch.randn(len(want), 2, want.shape[2], device=device)
        counts = torch.full((len(want),), 2, device=device)
        error = octavo.grouped_matmul(x, share, counts=counts) - x.double() @ want.mT
        assert (error.abs() <= 2**-7 * (x.double().abs() @ want.abs().mT)).all()


@pytest.mark.parametrize(
    ("format", "group_size", "width", "narrowed"),
    [
        ("int4", 128, 2752, 64),
        ("int4", 128, 176, 16),
        ("int4", 128, 256, 128),
        ("int4", None, 88, 88),
        ("mxfp4", 32, 1440, 32),
        ("nvfp4", 16, 720, 16),
    ],
)
def test_4_bit_shares_need_no_gather_where_groups_can_narrow(format, group_size, width, narrowed):
    whole = octavo.quantize_weight(torch.randn(2, 4 * width), format, group_size=group_size)
    for rank in range(4):
        share = shard(whole, 1, rank, 4)
        assert (share.block, share.g_idx, share.repacked.sources) == ((1, narrowed), None, None)


def test_bad_arguments_are_named():
    weight = octavo.quantize(torch.ones(6, 128))
    for arguments, name in [((2, 0, 2), "dim"), ((0, 2, 2), "rank"), ((0, 0, 4), "x")]:
        with pytest.raises(ValueError, match=f"{name}: expected"):
            shard(weight, *arguments)


def _two_ranks(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    torch.manual_seed(0)
    for width in (128, 192):
        # With its largest value in every 64 columns, a share is quantised as the whole is.
        x = torch.randn(7, 2 * width).clamp(-3, 3)
        x[:, ::64] = 3
        plain = torch.nn.Linear(2 * width, 4 * width)
        for layer in (
            Fp8Linear.from_linear(plain),
            W4A8Linear.from_linear(plain),
            W4A8Linear.from_linear(plain, None),
            QuantizedLinear(octavo.quantize_weight(plain.weight, "int8"), plain.bias),
            QuantizedLinear(octavo.quantize_weight(plain.weight, "int4", group_size=128)),
        ):
            want = layer(x)
            assert_same_bits(column_parallel(layer, parts=2)(x), share_of(want, 1, rank, 2, 2))
            torch.testing.assert_close(row_parallel(layer)(share_of(x, 1, rank, 2)), want)

        # Blocks of 64 to begin with, so that the hidden values are quantised alike too.
        shapes = (6, 4 * width, 2 * width), (6, 2 * width, 2 * width)
        weights = [
            octavo.quantize(torch.randn(shape) / 16, block)
            for shape, block in zip(shapes, [(128, 128), (128, 64)], strict=True)
        ]
        stacks = [octavo.quantize_weight(torch.randn(shape) / 16, "int8") for shape in shapes]
        narrow = [octavo.quantize_weight(torch.randn(shape) / 16, "mxfp4") for shape in shapes]
        routing = torch.randn(7, 6).topk(3)
        inputs = x, routing.indices, routing.values
        for layer in (
            Fp8Experts.from_quantized(*weights, limit=2.0),
            QuantizedExperts(*stacks, input_format="none"),
            QuantizedExperts(*narrow),
        ):
            for sharded in (expert_parallel(layer), row_parallel(layer)):
                torch.testing.assert_close(sharded(*inputs), layer(*inputs))

        # A share keeps the layer's input_format.
        layer = Fp8Linear.from_linear(plain, input_format="none")
        want = layer(x)
        assert_same_bits(column_parallel(layer)(x), share_of(want, 1, rank, 2))
        torch.testing.assert_close(row_parallel(layer)(share_of(x, 1, rank, 2)), want)
    dist.destroy_process_group()


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_eight_experts_on_three_ranks(device, monkeypatch, format):
    stacks = (torch.randn(8, n, 64, device=device) / 8 for n in (128, 64))
    layer = QuantizedExperts(
        *(octavo.quantize_weight(x, format) for x in stacks), input_format="none"
    )
    ids = torch.arange(8, device=device).view(4, 2)
    inputs = torch.randn(4, 64, device=device), ids, torch.rand(4, 2, device=device)
    shares = []
    for rank in range(3):
        monkeypatch.setattr(octavo.parallel, "_place_in", lambda _, rank=rank: (rank, 3))
        shares.append(expert_parallel(layer).share)
    assert [(each.first_expert, each.num_experts) for each in shares] == [(0, 3), (3, 3), (6, 2)]
    torch.testing.assert_close(sum(each(*inputs) for each in shares), layer(*inputs))


@pytest.mark.parametrize("gate", ["swiglu", "gpt-oss", "relu2"])
@pytest.mark.parametrize("stack", [None, "int8-channel", "int4-128", "mxfp4", *QSERVE_STACKS])
def test_shares_of_experts_keep_their_gate_and_biases(device, monkeypatch, stack, gate):
    """Three ranks cut blocks and groups, and share five experts unevenly."""
    case = Layer(4, device, hidden=64, width=480, stack=stack, gate=gate, bias=torch.bfloat16)
    layer = experts_of(case.gate_up, case.down, **case.options, input_format="none")
    for share_out in (expert_parallel, row_parallel):
        inputs = case.x, case.ids, case.weights
        got = summed_over_ranks(share_out, layer, 3, inputs, monkeypatch)
        case.assert_close(got, input_format="none")


def test_qserves_experts_are_shared_by_whole_groups(monkeypatch):
    case = Layer(1, "cpu", hidden=32, width=200, stack="qserve-128")
    layer = W4A8Experts(case.gate_up, case.down)
    monkeypatch.setattr(octavo.parallel, "_place_in", lambda _: (1, 2))
    assert row_parallel(layer).share.quantized[1].shape == (5, 32, 72)
    monkeypatch.setattr(octavo.parallel, "_place_in", lambda _: (1, 3))
    with pytest.raises(ValueError, match="layer: expected at least 3 groups of 128, got 2"):
        row_parallel(layer)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_shares_of_qserves_stacks(dim):
    whole = octavo.quantize_int4(torch.randn(4, 40, 256))
    want = share_of(octavo.dequantize(whole), dim, 1, 2)
    assert torch.equal(octavo.dequantize(shard(whole, dim, 1, 2)), want)


def test_two_processes_give_one_processs_result(tmp_path):
    torch.multiprocessing.spawn(_two_ranks, (tmp_path / "meeting",), nprocs=2)


def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "parallel.py"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    run = subprocess.run(
        [*launcher, "--nproc-per-node=2", example],
        capture_output=True,
        text=True,
        check=True,
        timeout=200,
    )
    mlp, experts = (
        float(line.split()[-1]) for line in run.stdout.splitlines() if "differs" in line
    )
    assert mlp < 0.05  # Its activations are quantised in narrower blocks.
    assert experts < 1e-6
