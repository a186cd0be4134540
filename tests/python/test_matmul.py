import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo import QuantizedTensor
from support import (
    FLOATS,
    FP8,
    GuardedOutput,
    assert_exact,
    assert_same_bits,
    embed,
    error_bound,
    integer_bias,
    integers,
    magnitudes,
    normals,
    operands,
    product,
    rows_of,
    transposed,
)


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


@pytest.mark.parametrize("m", [0, 1, 2, 3, 5, 65, 129])
@pytest.mark.parametrize(("n", "k"), [(1, 128), (0, 128), (200, 0), (200, 300), (136, 656), (7, 1)])
def test_any_shape(backend_device, m, n, k):
    a, b = operands(m, n, k, backend_device)
    bias = integer_bias(n, backend_device)
    assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)
    assert_exact(octavo.matmul(a, b, bias), a, b, bias)


TENSOR_CORE_BLOCKS = [(1, 128), (32, 32), (64, 64), (128, 32), (128, 256), (1, 656), (200, 656)]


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


@pytest.mark.parametrize("block", [(128, 128), *TENSOR_CORE_BLOCKS])
def test_common_blocks_take_the_tuned_path(gpu_backend, block):
    assert octavo.explain_matmul(*operands(3, 200, 656, "cuda", block)).startswith(gpu_backend)


@pytest.mark.usefixtures("gpu_backend")
def test_the_plan_says_why_it_is_slow():
    assert "rows of a are not" in octavo.explain_matmul(*operands(3, 8, 300, "cuda"))
    assert "multiple of 32" in octavo.explain_matmul(*operands(3, 8, 256, "cuda", (8, 8)))


@pytest.mark.parametrize("m", [4, 150])
@pytest.mark.parametrize("out_dtype", FLOATS)
@pytest.mark.parametrize("bias_dtype", FLOATS)
def test_every_output_and_bias_type(backend_device, m, out_dtype, bias_dtype):
    a, b = operands(m, 264, 256, backend_device)
    bias = integer_bias(2 * 264, backend_device, bias_dtype)[::2]
    out = octavo.matmul(a, b, bias, out_dtype=out_dtype)
    assert out.dtype == out_dtype
    assert_exact(out, a, b, bias)


layouts = st.fixed_dictionaries(
    {
        "offset": st.sampled_from([0, 16, 16, 16, 1]),
        "gap": st.sampled_from([0, 16, 32, 48, 3]),
        "step": st.sampled_from([1, 1, 1, 1, 2]),
    }
)


@given(
    m=st.integers(1, 140),
    n=st.integers(1, 140),
    k=st.integers(1, 30).map(lambda sixteens: 16 * sixteens),
    views=st.tuples(layouts, layouts, layouts, layouts),
    dtype=st.sampled_from(FLOATS),
)
def test_any_strides_and_offsets(backend_device, m, n, k, views, dtype):
    a, b = operands(m, n, k, backend_device)
    a_view = QuantizedTensor(embed(a.codes, **views[0]), embed(a.scales, **views[2]), a.block)
    b_view = QuantizedTensor(embed(b.codes, **views[1]), embed(b.scales, **views[2]), b.block)
    out = GuardedOutput(m, n, dtype, backend_device, **views[3])
    assert octavo.matmul(a_view, b_view, out=out.view) is out.view
    assert_exact(out.view, a, b)
    out.assert_surroundings_untouched()


@pytest.mark.parametrize("m", [6, 150])
@pytest.mark.parametrize("flipped", range(5))
def test_transposed_operands(backend_device, m, flipped):
    a, b = operands(m, 264, 384, backend_device)
    tensors = [a.codes, a.scales, b.codes, b.scales, torch.empty(m, 264, device=backend_device)]
    tensors[flipped] = transposed(tensors[flipped])
    a, b = QuantizedTensor(*tensors[:2], a.block), QuantizedTensor(*tensors[2:4], b.block)
    assert_exact(octavo.matmul(a, b, out=tensors[4]), a, b)


def test_broadcast_codes_and_scales(backend_device):
    a, b = operands(1, 136, 256, backend_device)
    a = QuantizedTensor(a.codes.expand(9, -1), a.scales.expand(9, -1), a.block)
    b = QuantizedTensor(b.codes, b.scales[:1, :1].expand(2, 2), b.block)
    assert_exact(octavo.matmul(a, b), a, b)


def test_leading_axes(backend_device):
    flat, b = operands(12, 40, 256, backend_device)
    a = QuantizedTensor(flat.codes.view(3, 4, -1), flat.scales.view(3, 4, -1), flat.block)
    assert_exact(octavo.matmul(a, b), a, b)
    assert_same_bits(octavo.matmul(rows_of(flat, 5), b), octavo.matmul(flat, b)[5])

    swapped = QuantizedTensor(a.codes.transpose(0, 1), a.scales.transpose(0, 1), a.block)
    buffer = torch.zeros(4, 5, 40, device=backend_device)
    assert_exact(octavo.matmul(swapped, b, out=buffer[:, :3]), swapped, b)
    assert not buffer[:, 3:].any()


def test_out_may_share_a_buffer_with_an_input(backend_device):
    a, b = operands(9, 64, 128, backend_device)
    buffer = torch.zeros(9, 256, dtype=torch.uint8, device=backend_device)
    a = QuantizedTensor(buffer[:, :128].view(FP8).copy_(a.codes), a.scales, a.block)
    assert_exact(octavo.matmul(a, b, out=buffer[:, 128:].view(torch.bfloat16)), a, b)


def test_shards_that_share_a_scale_add_up(backend_device):
    a, b = operands(5, 136, 128, backend_device)

    def shard(x, columns):
        return QuantizedTensor(x.codes[:, columns], x.scales, x.block)

    halves = [
        octavo.matmul(shard(a, columns), shard(b, columns), out_dtype=torch.float32)
        for columns in (slice(0, 64), slice(64, 128))
    ]
    assert_exact(halves[0] + halves[1], a, b)


@pytest.mark.parametrize("m", [2, 140])
@pytest.mark.parametrize("positive", [False, True])
def test_error_bounds(backend_device, m, positive):
    a, b = operands(m, 200, 4096, backend_device, make=normals)
    if positive:
        a, b = magnitudes(a), magnitudes(b)
    want = product(a, b)
    error = octavo.matmul(a, b, out_dtype=torch.float32) - want
    assert (error.abs() <= error_bound(a, b)).all()
    if not positive:
        assert (error.norm(dim=1) <= 1e-3 * want.norm(dim=1)).all()


@pytest.mark.parametrize("m", [5, 150])
def test_nan_spreads_only_along_its_row_or_column(backend_device, m):
    a, b = operands(m, 200, 384, backend_device)
    a.scales[1, 2] = torch.nan
    b.codes.view(torch.uint8)[7, 5] = 0x7F
    want = torch.zeros(m, 200, dtype=torch.bool, device=backend_device)
    want[1] = want[:, 7] = True
    assert torch.equal(octavo.matmul(a, b).isnan(), want)


@pytest.mark.parametrize("m", [1, 256])
@pytest.mark.parametrize("place", range(4))
def test_every_code_multiplies_as_its_value(backend_device, m, place):
    """Back ends widen codes by moving their bits, differently for each place in a word."""
    codes = torch.zeros(256, 32, dtype=torch.uint8, device=backend_device)
    codes[:, place] = torch.arange(256)
    every = QuantizedTensor(codes.view(FP8), torch.ones(256, 1, device=backend_device), 32)
    want = every.codes[:, place].float().expand(m, -1)
    unit = ones(m, 32, [[1]] * m, 32, backend_device)
    as_weights = octavo.matmul(unit, every, out_dtype=torch.float32)
    as_tokens = octavo.matmul(every, unit, out_dtype=torch.float32).T
    for got in (as_weights, as_tokens):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("exponents", [(-63, -63), (58, 58), (120, -120), (-120, 120)])
def test_scales_at_the_ends_of_their_range(backend_device, exponents):
    a, b = (ones(3, 256, [[2.0**each] * 2] * 3, 128, backend_device) for each in exponents)
    assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)


def test_the_least_sums_that_every_back_end_keeps_precise(backend_device):
    a, b = (ones(1, 32, [[scale]], 32, backend_device) for scale in (1.3 * 2**-60, 2**-55))
    assert octavo.matmul(a, b, out_dtype=torch.float32).item() == pytest.approx(
        1.3 * 2**-110, rel=1e-6, abs=0
    )


def test_batch_invariant_rows_do_not_depend_on_their_batch(backend_device):
    a, b = operands(4096, 256, 4096, backend_device, make=normals)
    options = {"bias": torch.randn(256, device=backend_device), "out_dtype": torch.float32}
    results = [
        octavo.matmul(rows_of(a, slice(-m, None)), b, batch_invariant=True, **options)[-1]
        for m in (1, 31, 32, 33, 129, 4096)
    ]
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_batch_invariant_rows_do_not_depend_on_their_layout(backend_device):
    a, b = operands(3, 64, 1040, backend_device, make=normals)
    scales = a.scales[:1]
    batches = [
        rows_of(a, slice(1)),
        QuantizedTensor(a.codes[:1].expand(3, -1), scales.expand(3, -1), a.block),
        QuantizedTensor(embed(a.codes, offset=1), a.scales, a.block),
        QuantizedTensor(a.codes, a.scales[:2], (2, 128)),
        QuantizedTensor(a.codes, scales, (3, 128)),
    ]
    first, *others = (
        octavo.matmul(batch, b, batch_invariant=True, out_dtype=torch.float32)[0]
        for batch in batches
    )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("m", [3, 100])
def test_results_repeat(backend_device, m):
    a, b = operands(m, 128, 4096, backend_device, make=normals)
    first = octavo.matmul(a, b, out_dtype=torch.float32)
    for _ in range(5):
        assert_same_bits(octavo.matmul(a, b, out_dtype=torch.float32), first)


@pytest.mark.parametrize("max_sms", [1, 2, 7, 1000])
@pytest.mark.parametrize("m", [2, 300])
def test_a_cap_on_sms(backend_device, m, max_sms):
    a, b = operands(m, 700, 384, backend_device)
    assert_exact(octavo.matmul(a, b, max_sms=max_sms), a, b)
    if backend_device == "cuda":
        plan = octavo.explain_matmul(a, b, max_sms=max_sms)
        assert int(plan.split("blocks=")[1].split()[0]) <= max_sms
