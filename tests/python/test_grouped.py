import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import INTEGER_STACKS, LAYOUTS, QSERVE_STACKS, STACKS, Grouped, Integers, Unquantised
from support import (
    FLOATS,
    GuardedOutput,
    assert_same_bits,
    embed,
    normals,
    rows_of,
    transposed,
    values,
)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "counts", [[0, 5, 0, 1], [0, 0, 0], [], [1, 33], [3, 257, 0, 128]], ids=str
)
def test_each_expert_multiplies_its_own_rows_and_no_others(backend_device, counts, layout, index):
    case = Grouped(counts, 72, 144, backend_device, layout, index=index)
    case.assert_exact(case.run(torch.bfloat16))


@given(
    counts=st.lists(st.integers(0, 9) | st.integers(0, 300), max_size=5),
    n=st.integers(0, 140) | st.sampled_from([128, 256, 384]),
    k=st.integers(0, 200) | st.sampled_from([128, 272]),
    layout=st.sampled_from(LAYOUTS),
    block=st.sampled_from([(128, 128), (1, 128), (64, 64), (32, 32), (48, 100), (256, 256)]),
    dtype=st.sampled_from(FLOATS),
    max_sms=st.sampled_from([None, 1, 2, 5]),
)
def test_any_shape_is_exact(backend_device, counts, n, k, layout, block, dtype, max_sms):
    case = Grouped(counts, n, k, backend_device, layout, block)
    case.assert_exact(case.run(dtype, max_sms=max_sms))


@pytest.mark.parametrize("stack", STACKS)
def test_unquantised_rows_are_exact(backend_device, stack):
    for layout, dtype, counts, n, k in [
        ("ragged", torch.bfloat16, [3, 130, 0, 1], 72, 272),
        ("masked", torch.float16, [1, 0, 33], 136, 256),
        ("row_ids", torch.bfloat16, [0, 5, 2], 50, 77),
        ("offsets", torch.float32, [4, 9], 24, 144),
        ("ends", torch.bfloat16, [2, 1], 8, 0),
        ("ends", torch.bfloat16, [], 8, 16),
    ]:
        case = Unquantised(counts, n, k, backend_device, stack, layout, dtype)
        case.assert_exact(case.run(dtype))


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_unquantised_rows_meet_the_error_bound(backend_device, stack, dtype):
    format, block = STACKS[stack]
    plain = torch.randn(2, 72, 512, device=backend_device)
    b = octavo.quantize_weight(plain, format, group_size=block)
    a = torch.randn(2, 5, 512, device=backend_device).to(dtype)
    counts = torch.tensor([5, 5], device=backend_device)
    got = octavo.grouped_matmul(a, b, counts=counts, out_dtype=torch.float32)
    want = a.double() @ values(b).mT
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() <= 4e-3
    assert_same_bits(octavo.grouped_matmul(a, b, counts=counts), got.to(dtype))
    family = {"int4": "uint4", "mxfp4": "e2m1", "nvfp4": "e2m1"}.get(format, format)
    assert f"weights={family} inputs={'bf16' if dtype == torch.bfloat16 else 'fp16'}" in (
        octavo.explain_grouped_matmul(a, b, counts=counts)
    )


@pytest.mark.parametrize("block", [(128, 128), (1, 256)])
def test_fp8_rows_multiply_a_weight(backend_device, block):
    case = Grouped([5, 0, 70], 136, 256, backend_device, block=block)
    case.b = octavo.Weight("fp8", case.b.codes, case.b.scales, block)
    case.assert_exact(case.run())


@pytest.mark.parametrize("stack", ["int4-128", "mxfp4"])
def test_fp8_rows_multiply_a_4_bit_weight(backend_device, stack):
    case = Grouped([5, 0, 70], 136, 272, backend_device, block=(1, 272))
    case.b = Unquantised([5, 0, 70], 136, 272, backend_device, stack).b
    case.assert_exact(case.run())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("experts", [1025, 16384])
def test_many_experts(backend_device, experts, layout):
    counts = [0] * experts
    for expert in (0, 31, 32, 700, 1023, experts - 1):
        counts[expert] = 1 + expert % 3
    case = Grouped(counts, 8, 16, backend_device, layout, (8, 16))
    case.assert_exact(case.run())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        ([3, 3000, 0, 64, 65, 129, 192, 193, 384], 896, 2048),  # Odd numbers of tiles, both ways.
        ([5000, 1, 2049], 256, 7168),  # Taller than a band.
        ([(7 * i) % 40 for i in range(300)], 1024, 256),
        ([0, 0, 2, 0], 512, 7168),  # So few tiles that K is split.
        ([150, 0, 20, 300], 128, 4096),
    ],
)
def test_large_groups(counts, n, k, layout):
    case = Grouped(counts, n, k, "cuda", layout)
    case.assert_exact(case.run(torch.bfloat16))


def test_random_data_meets_the_error_bound(backend_device):
    case = Grouped([2, 70, 13], 136, 1024, backend_device, make=normals)
    want = case.expected()
    assert ((case.run() - want).norm(dim=1) <= 1e-3 * want.norm(dim=1)).all()


def test_padding_affects_no_result(backend_device):
    case = Grouped([1, 33], 136, 256, backend_device, "masked", make=normals)
    with_nan = case.run()
    case.rows.codes.view(torch.uint8)[case.unowned] = 0
    case.rows.scales[case.unowned] = 0
    assert_same_bits(case.run(), with_nan)


def test_each_experts_scales_start_afresh(backend_device):
    def ones(*shape):
        return torch.ones(shape, device=backend_device)

    a = octavo.QuantizedTensor(ones(2, 128).to(torch.float8_e4m3fn), ones(2, 1), 128)
    scales = torch.tensor([1.0, 2, 3, 4], device=backend_device).view(2, 2, 1)
    b = octavo.QuantizedTensor(ones(2, 192, 128).to(a.codes.dtype), scales, (128, 128))
    out = octavo.grouped_matmul(a, b, offsets=torch.tensor([1, 2], device=backend_device))
    assert out.dtype == torch.bfloat16
    assert out[:, [0, 127, 128, 191]].tolist() == [[128, 128, 256, 256], [384, 384, 512, 512]]


def _widened(tensor, axis, by):
    shape = list(tensor.shape)
    shape[axis] += by
    return tensor.new_empty(shape).narrow(axis, 0, tensor.shape[axis]).copy_(tensor)


VIEWS = {
    "rows apart": lambda x: _widened(x, -1, 128),
    "odd rows": lambda x: _widened(x, -1, 3),
    "matrices apart": lambda x: _widened(x, -2, 5),
    "transposed": transposed,
    "experts inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("layout", ["ragged", "masked"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("which", ["a.codes", "a.scales", "b.codes", "b.scales", "out"])
def test_strides_are_honoured(backend_device, which, view, layout):
    case = Grouped([5, 0, 70], 136, 256, backend_device, layout)
    arguments = {"a": case.a, "b": case.b, "out": case.blank(torch.float16)}
    name, _, part = which.partition(".")
    old = arguments[name]
    arguments[name] = (
        replace(old, **{part: VIEWS[view](getattr(old, part))}) if part else VIEWS[view](old)
    )
    groups = {name: embed(each[None], offset=1, step=3)[0] for name, each in case.groups.items()}
    case.assert_exact(octavo.grouped_matmul(**arguments, **groups))


@pytest.mark.parametrize("block", [(128, 128), (32, 32), (1, 1024)], ids=str)
@pytest.mark.parametrize("counts", [[3, 0, 9], [130, 20, 70]], ids=str)
@pytest.mark.parametrize("k", [1024, 1001])
def test_each_experts_masked_scales_may_lie_apart(backend_device, k, counts, block):
    case = Grouped(counts, 72, k, backend_device, "masked", block)
    codes, scales = case.a.codes, case.a.scales
    padded = torch.nn.functional.pad(scales, (0, 0, 0, 4), value=math.nan)
    for each in (padded[:, :-4], transposed(padded)[:, :-4]):
        a = octavo.QuantizedTensor(codes, each, case.a.block)
        case.assert_exact(octavo.grouped_matmul(a, case.b, **case.groups, out=case.blank()))


def test_the_output_may_not_overlap_a_later_experts_scales(device):
    case = Grouped([1, 1], 8, 128, device, "masked")
    memory = torch.ones(2, 100, device=device)
    a = octavo.QuantizedTensor(case.a.codes, memory[:, :4, None], case.a.block)
    with pytest.raises(ValueError, match=r"out: .* overlaps a\.scales"):
        octavo.grouped_matmul(a, case.b, **case.groups, out=memory[1, :64].view(2, 4, 8))


def test_experts_may_share_one_matrix(backend_device):
    case = Grouped([5, 9], 136, 256, backend_device)
    case.b = replace(case.b, codes=case.b.codes[:1].expand(2, -1, -1))
    case.assert_exact(case.run())


def test_one_expert_may_have_several_runs_of_row_ids(backend_device):
    case = Grouped([5, 130, 7], 72, 128, backend_device, "row_ids")
    case.b.codes[1:], case.b.scales[1:] = case.b.codes[0], case.b.scales[0]
    case.groups["row_ids"].clamp_(max=0)
    case.assert_exact(case.run())


def test_batch_invariant_rows_keep_their_bits(backend_device):
    n, k = (256, 4096) if backend_device == "cuda" else (8, 256)
    row = normals(1, k, (1, 128), backend_device)
    weights = Grouped([0, 0], n, k, backend_device, make=normals).b
    results = []
    for counts in [[0, 1], [3, 9], [0, 31], [40, 33], [0, 100], [1, 129], [0, 200], [900, 4096]]:
        for layout in ("ragged", "masked", "row_ids"):
            case = Grouped(counts, n, k, backend_device, layout, make=normals)
            last = case.slices[1].stop - 1
            case.b, case.rows.codes[last], case.rows.scales[last] = weights, row.codes, row.scales
            results.append(case.run(batch_invariant=True).flatten(0, -2)[last].clone())
    results.append(
        octavo.matmul(row, rows_of(weights, 1), out_dtype=torch.float32, batch_invariant=True)[0]
    )
    for result in results:
        assert_same_bits(result, results[0])


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[0, 3], [70, 300, 9]])
def test_results_repeat(counts):
    case = Grouped(counts, 256, 7168, "cuda", make=normals)
    first = case.run()
    assert all(torch.equal(case.run(), first) for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize("stack", [None, "fp8-128x128", "int8-channel"])
def test_a_graph_follows_new_counts(stack):
    if stack is None:
        case = Grouped([256, 256], 256, 4096, "cuda", "offsets", make=normals)
    else:
        case = Unquantised([256, 256], 256, 4096, "cuda", stack, "offsets")
    offsets = case.groups["offsets"].copy_(torch.tensor([1, 129, 257]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    for new in ([1, 1, 257], [1, 2, 2], [1, 400, 513], [1, 1, 1]):
        offsets.copy_(torch.tensor(new))
        graph.replay()
        assert_same_bits(replayed, case.run())


HUGE = 2**63 - 1
BAD_GROUPS = [
    (
        {"starts": [0, 100], "counts": [4, 4]},
        "starts: .* within the 8 rows, but expert 1 has 4 from",
    ),
    ({"starts": [0, 4], "counts": [4, -1]}, "counts: .* expert 1 has -1"),
    ({"starts": [-3, 4], "counts": [4, 4]}, "starts: .* expert 0 has 4 from row -3"),
    ({"starts": [0, 4], "counts": [4, 2**32 + 1]}, "counts: .* expert 1 has 4294967297"),
    ({"starts": [HUGE, 4], "counts": [HUGE, 0]}, "starts: .* expert 0"),
    ({"starts": [0, 2], "counts": [4, 4]}, "starts: .* expert 0 and expert 1 share row 2"),
    ({"offsets": [6, 2]}, "offsets: .* expert 1 has -4"),
    ({"offsets": [-HUGE, HUGE, 900]}, "offsets: .* expert 0"),
    ({"counts": [4, 5]}, "counts: expected 0 to 4 rows, but expert 1 has 5"),
    ({"counts": [-7, 1]}, "counts: .* expert 0 has -7"),
    ({"row_ids": [2] * 8}, "row_ids: expected -1 or one of 2 experts, got 2 in row 0"),
    ({"row_ids": [0] * 7 + [-2]}, "row_ids: .* got -2 in row 7"),
    ({"row_ids": [0] * 4 + [1] * 4}, "row_ids: .* multiple of 128, but expert 1 starts in row 4"),
]


def _run_on_eight_rows(groups, out):
    case = Grouped([8, 0], 128, 128, out.device, "ends")
    a = rows_of(case.rows, slice(8))
    if list(groups) == ["counts"]:
        a = octavo.QuantizedTensor(a.codes.view(2, 4, -1), a.scales.view(2, 4, -1), 128)
        out = out.view(2, 4, -1)
    tensors = {name: torch.tensor(each, device=out.device) for name, each in groups.items()}
    octavo.grouped_matmul(a, case.b, **tensors, out=out)


@pytest.mark.parametrize(("groups", "complaint"), BAD_GROUPS)
def test_checking_names_the_expert(device, groups, complaint, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    out = torch.full((8, 128), math.nan, device=device)
    with pytest.raises(ValueError, match=complaint):
        _run_on_eight_rows(groups, out)
    assert out.isnan().all()


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("groups", [groups for groups, _ in BAD_GROUPS])
def test_bad_groups_stay_inside_the_buffers(groups):
    out = GuardedOutput(8, 128, torch.bfloat16, "cuda", offset=128 * 200)
    _run_on_eight_rows(groups, out.view)
    out.assert_surroundings_untouched()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_checking_accepts_good_groups_and_stands_aside_for_a_capture(layout, monkeypatch):
    monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    case = Grouped([3, 0, 130], 72, 128, "cuda", layout)
    case.assert_exact(case.run())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    graph.replay()
    case.assert_exact(replayed)


def test_the_plan_says_why_it_is_slow(gpu_backend):
    case = Grouped([3, 4], 64, 128, "cuda")
    assert case.explain().startswith(f"{gpu_backend} grouped")
    apart = torch.empty(2, 64 * 128 + 8, dtype=case.b.codes.dtype, device="cuda")
    case.b = replace(case.b, codes=apart[:, :-8].view(2, 64, 128).copy_(case.b.codes))
    assert "slow path: the experts of b" in case.explain()
    case.assert_exact(case.run())


@pytest.mark.parametrize("stack", INTEGER_STACKS)
def test_int8_rows_give_the_dense_products_bits(backend_device, stack):
    for layout, counts in zip(LAYOUTS, itertools.cycle([[3, 0, 20], [17, 40]])):
        case = Integers(counts, 40, 272, backend_device, stack, layout)
        case.assert_exact(case.run())


@pytest.mark.parametrize("stack", QSERVE_STACKS)
def test_qserves_experts_multiply_unquantised_rows(device, stack):
    case = Integers([3, 0, 4], 40, 200, device, stack, "masked")
    x, weights = case.x.half().unflatten(0, case.leading), octavo.dequantize(case.b).double()
    got = octavo.grouped_matmul(x, case.b, **case.groups, out_dtype=torch.float32)
    error, bound = got - x.double() @ weights.mT, 2**-7 * (x.double().abs() @ weights.abs().mT)
    assert (error.abs() <= bound).flatten(0, 1)[~case.unowned].all()
