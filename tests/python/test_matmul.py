"""What the dense matmul promises, for every row of the table of formats on every back end."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import Case, map_tensors
from formats import KINDS, ROWS, Data, over
from plans import blocks
from support import FLOATS, GuardedOutput, assert_same_bits, embed, transposed


@over(ROWS)
def test_small_integers_are_exact_with_a_short_last_block(backend_device, row):
    for m, n, k in [(3, 200, 656), (130, 41, 304), (17, 136, 301)]:
        case = Case(row, m, n, k, backend_device)
        case.check(case.run(), case.explain())


@over(KINDS)
def test_any_shape(backend_device, row):
    for n, k in [(1, 128), (0, 128), (200, 0), (7, 1), (40, 144)]:
        case = Case(row, 129, n, k, backend_device, bias=torch.bfloat16)
        for m in (0, 1, 2, 5, 65, 129):
            part = case.with_inputs(lambda x, m=m: x[:m])
            part.check(part.run(torch.bfloat16), f"{m} x {n} x {k}")


@over(ROWS)
def test_error_bounds(backend_device, row):
    heights = (2, 140) if backend_device == "cuda" else (2, 18)
    for m, data in itertools.product(heights, (Data.RANDOM, Data.POSITIVE)):
        case = Case(row, m, 72, 4096, backend_device, data)
        got, want = case.run(), case.expected()
        case.check(got, f"{data}: {case.explain()}")
        if data is Data.RANDOM:
            worst = ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()
            assert worst <= (1e-3 if row.is_quantized else 4e-3), case.explain()


@over(ROWS, lambda row: row.is_tuned)
def test_a_tuned_kernel_runs(gpu_backend, row):
    """Every GPU runs the sm80 kernels, so sm90 may leave a rare pair of types to them."""
    allowed = (gpu_backend,) if row.is_quantized else (gpu_backend, "sm80")
    for m in (1, 3, 300):
        plan = Case(row, m, 200, 656, "cuda").explain()
        assert plan.startswith(allowed), plan
        assert row.operands in plan


@over(KINDS)
def test_every_type_of_output_bias_and_scale(backend_device, row):
    for turn, (out, bias) in enumerate(itertools.product(FLOATS, FLOATS)):
        m, scale = (4, 130)[turn % 2], FLOATS[(turn + turn // 3) % 3]
        case = Case(row, m, 72, 144, backend_device, bias=bias, scale_dtype=scale)
        case.bias = case.bias.repeat_interleave(2)[::2]
        got = case.run(out)
        assert got.dtype == out
        case.check(got, f"{out=} {bias=} {scale=}")


layouts = st.fixed_dictionaries(
    {
        "offset": st.sampled_from([0, 16, 16, 16, 1]),
        "gap": st.sampled_from([0, 16, 32, 48, 3]),
        "step": st.sampled_from([1, 1, 1, 1, 2]),
    }
)


def _viewed(operand, view, only=None):
    return map_tensors(operand, lambda x: view(x.reshape(len(x), -1)).view_as(x), only)


@over(KINDS)
@settings(max_examples=10)
@given(
    m=st.integers(1, 140),
    n=st.integers(1, 140),
    k=st.integers(1, 30).map(lambda sixteens: 16 * sixteens) | st.integers(1, 300),
    views=st.tuples(layouts, layouts, layouts),
    dtype=st.sampled_from(FLOATS),
    max_sms=st.sampled_from([None, 1, 5]),
)
def test_any_strides_and_offsets(backend_device, row, m, n, k, views, dtype, max_sms):
    case = Case(row, m, n, k, backend_device)
    case.a = _viewed(case.a, lambda x: embed(x, **views[0]))
    case.b = _viewed(case.b, lambda x: embed(x, **views[1]))
    out = GuardedOutput(m, n, dtype, backend_device, **views[2])
    assert case.run(out=out.view, max_sms=max_sms) is out.view
    case.check(out.view)
    out.assert_surroundings_untouched()


@over(KINDS)
def test_every_column_is_written_and_nothing_else(backend_device, row):
    for n in (32, 96, 41):
        case = Case(row, 19, n, 256, backend_device)
        for layout in ({}, {"gap": 8}, {"offset": 3, "gap": 1}, {"step": 2}):
            out = GuardedOutput(19, n, torch.float16, backend_device, **layout)
            case.check(case.run(out=out.view), layout)
            out.assert_surroundings_untouched()


@over(KINDS)
def test_each_tensor_may_be_transposed_or_misaligned(backend_device, row):
    views = (transposed, lambda x: embed(x, offset=1), lambda x: embed(x, gap=16))
    for m in (6, 150) if backend_device == "cuda" else (6,):
        case = Case(row, m, 136, 272, backend_device)
        judge = case.judge(torch.float32)
        assert judge(case.run(out=transposed(torch.empty(m, 136, device=backend_device)))) is None
        for name, only, view in itertools.product("ab", ("codes", "scales", None), views):
            changed = copy.copy(case)
            setattr(changed, name, _viewed(getattr(case, name), view, only))
            assert judge(changed.run()) is None, (name, only, changed.explain())


@over(KINDS)
def test_broadcast_inputs_and_scales(backend_device, row):
    case = Case(row, 1, 136, 256, backend_device).with_inputs(lambda x: x.expand(9, -1))
    case.b = map_tensors(case.b, lambda x: x.flatten()[:1].expand_as(x), "scales")
    case.check(case.run())


@over(KINDS)
def test_leading_axes(backend_device, row):
    flat = Case(row, 12, 40, 256, backend_device)
    lone = flat.with_inputs(lambda x: x[5])
    assert_same_bits(lone.run(), flat.run()[5])
    batches = flat.with_inputs(lambda x: x.unflatten(0, (3, 4)))
    batches.check(batches.run())

    swapped = batches.with_inputs(lambda x: x.transpose(0, 1))
    buffer = torch.zeros(4, 5, 40, device=backend_device)
    swapped.check(swapped.run(out=buffer[:, :3]))
    assert not buffer[:, 3:].any()


@over(KINDS)
def test_out_may_share_a_buffer_with_an_input(backend_device, row):
    case = Case(row, 9, 64, 128, backend_device)
    buffer = torch.zeros(9, 256, dtype=row.inputs, device=backend_device)
    case.a = map_tensors(case.a, buffer[:, :128].copy_, "codes")
    case.check(case.run(out=buffer[:, 128:].view(torch.bfloat16)[:, :64]))


@over(ROWS, lambda row: row.inputs != torch.float32)
def test_scales_of_any_size_and_sign(backend_device, row):
    """A code times such a scale lies far outside the range of fp16."""
    for factors in ([2.0**40], [2.0**-40], [2.0**20, 1], [1, 2.0**-20], [-1, 0, 1]):
        case = Case(row, 4, 136, 528, backend_device, Data.RANDOM)
        case.rescale(factors)
        case.check(case.run(), f"{factors}: {case.explain()}")


@over(KINDS, lambda row: not row.is_quantized)
def test_inputs_of_any_size(backend_device, row):
    """Those in fp16 reach its largest values and its subnormal ones."""
    factors = [2.0**13, 2.0**-22] if row.inputs == torch.float16 else [2.0**60, 2.0**-60]
    case = Case(row, 2, 72, 272, backend_device, Data.RANDOM)
    case.a = (case.a * torch.tensor(factors, device=backend_device)[:, None]).to(row.inputs)
    case.check(case.run(), case.explain())


@over(KINDS)
def test_nan_stays_in_its_row_or_channel(backend_device, row):
    for m in (5, 70):
        case = Case(row, m, 136, 272, backend_device)
        (case.a.scales if row.is_quantized else case.a)[1, 0] = math.nan
        if len(case.b.scales) > 1 and not row.format.has_records:
            case.b.scales[1] = math.nan
        got = case.run()
        case.check(got, case.explain())
        assert got[1].isnan().all()
        assert got[0, 0].isfinite()


@over(KINDS, lambda row: row.format.family == "fp8")
def test_a_nan_code_stays_in_its_channel(backend_device, row):
    for m in (5, 70):
        case = Case(row, m, 136, 272, backend_device)
        case.b.codes.view(torch.uint8)[7, 5] = 0x7F
        got = case.run()
        case.check(got, case.explain())
        assert got.isnan().sum() == m


@over(KINDS, lambda row: not row.format.is_packed)
def test_every_code_multiplies_as_its_value(backend_device, row):
    """Back ends widen codes by moving their bits, differently for each place in a word."""
    for m in (1, 70):
        for place in range(4):
            case = Case(row, m, 256, 32, backend_device)
            case.b.codes.view(torch.uint8).zero_()[:, place] = torch.arange(256)
            case.check(case.run(), f"{place=}: {case.explain()}")


@over(ROWS)
def test_batch_invariant_rows_do_not_depend_on_their_batch(backend_device, row):
    tall, n, k = (4096, 256, 4096) if backend_device == "cuda" else (70, 40, 1040)
    case = Case(row, tall, n, k, backend_device, Data.RANDOM, bias=torch.float32)
    want = case.run(batch_invariant=True)[-1]
    for m in (1, 31, 32, 33, tall // 32 + 1):
        part = case.with_inputs(lambda x, m=m: x[-m:])
        assert torch.equal(part.run(batch_invariant=True)[-1], want), m


@over(KINDS)
def test_batch_invariant_rows_do_not_depend_on_their_layout(backend_device, row):
    case = Case(row, 3, 64, 1040, backend_device, Data.RANDOM)
    want = case.run(batch_invariant=True)[0]
    for view in (lambda x: x[:1], lambda x: x[:1].expand(3, -1), lambda x: embed(x, offset=1)):
        assert_same_bits(case.with_inputs(view).run(batch_invariant=True)[0], want)


@over(KINDS)
def test_results_repeat(backend_device, row):
    for m, k in [(3, 4096), (100, 4096 if backend_device == "cuda" else 272)]:
        case = Case(row, m, 128, k, backend_device, Data.RANDOM)
        first = case.run()
        for _ in range(3):
            assert_same_bits(case.run(), first)


@pytest.mark.usefixtures("gpu_backend")
@over(KINDS)
def test_a_cap_on_sms(row):
    for m in (2, 300):
        case = Case(row, m, 700, 384, "cuda")
        for max_sms in (1, 2, 7, 1000):
            plan = case.explain(max_sms=max_sms)
            case.check(case.run(max_sms=max_sms), plan)
            assert blocks(plan) <= max_sms, plan
