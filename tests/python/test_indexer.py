"""The indexer's scores and selections, on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from indexed import Paged, Ragged, pages_of, with_scores
from octavo import QuantizedTensor, indexer
from support import FLOATS, FP8, GuardedOutput, assert_same_bits, embed

# Two requests, whose ranges neither rise nor start on a tile, with rows that are empty or cut off.
RANGES = [
    (0, 1), (0, 64), (0, 65), (3, 200), (200, 200), (9, 4), (200, 531), (-5, 20), (263, 9999),
    (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (130, 131),
]  # fmt: skip
SHAPES = [(64, 128), (32, 128), (1, 16), (20, 64), (47, 112)]


def assert_exact(rows, device, **options):
    got = rows.scores(device, **options)
    assert torch.equal(got, rows.expected_scores(got.shape[1]).float())


@pytest.mark.parametrize(("heads", "width"), SHAPES)
def test_ragged_scores(backend_device, heads, width):
    assert_exact(Ragged(RANGES, 531, heads, width), backend_device)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("heads", [32, 64])
def test_paged_scores(backend_device, tokens, heads):
    assert_exact(Paged([65, 0, 1, 200, 64], tokens, heads), backend_device)


@pytest.mark.parametrize("page_keys", [4, 16, 32, 96, 256])
def test_pages_of_any_size(backend_device, page_keys):
    assert_exact(Paged([300, 31, 33], 2, 8, 48, page_keys), backend_device)


@pytest.mark.parametrize("max_sms", [1, 3, None])
def test_many_rows_and_long_ones(device, max_sms):
    """A block then has several groups for each thread, and many laps of its ring."""
    short = [(row, row + 2) if row % 70 < 2 else (0, 0) for row in range(3300)]
    assert_exact(Ragged([*short, (1, 3400), (0, 3000)], None, 4, 16), device, max_sms=max_sms)
    assert_exact(Paged([0] * 400 + [2500, 0, 70], 1, 4, 16, 32), device, max_sms=max_sms)


@given(st.data())
def test_any_batch(device, data):
    contexts = data.draw(st.lists(st.integers(0, 300), min_size=1, max_size=4))
    tokens, heads = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 64))
    rows = Paged(contexts, tokens, heads, 16 * data.draw(st.integers(1, 8)))
    assert_exact(rows, device, max_sms=data.draw(st.integers(0, 5)))
    k = data.draw(st.integers(1, 200))
    assert torch.equal(rows.select(device, k), rows.expected_best(k))


def assert_close(got, want):
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 1e-3


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_random_scores_are_close_and_do_not_depend_on_the_batch(
    backend_device, heads, batch_invariant
):
    rows = Ragged([(7, 700)] * 9, heads=heads, exact=False)
    got = rows.scores(backend_device, max_length=693, batch_invariant=batch_invariant)
    assert_close(got, rows.expected_scores(693))
    for count in (1, 2, 3):
        alone = Ragged([(100, 700)] * count, heads=heads)
        alone.q, alone.weights = rows.q[-count:], rows.weights[-count:]
        alone.keys, alone.scales = rows.keys, rows.scales
        own = alone.scores(backend_device, max_length=600, batch_invariant=batch_invariant)
        assert_same_bits(own, got[-count:, 93:])


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_batch_invariance_gives_ragged_keys_the_bits_of_paged_ones(backend_device, heads, tokens):
    paged = Paged([900], tokens, heads, exact=False)
    assert_same_bits(
        paged.as_ragged().scores(backend_device, batch_invariant=True),
        paged.scores(backend_device, max_length=900),
    )


@pytest.mark.parametrize("heads", [5, 64])
def test_weights_and_codes_of_any_size(backend_device, heads):
    """On sm90 each row's weighted sum of heads gets a scale of its own."""
    rows = Ragged([(0, 200)] * 8, heads=heads, exact=False)
    rows.weights *= torch.tensor([1e-33, 1e-8, 1, 1e8, 1e28, 1, 1, 1])[:, None]
    rows.weights[5] *= torch.logspace(-9, 0, heads)
    rows.q[6] = (torch.randn(heads, 128) / 100).to(FP8)
    rows.q[7, 0], rows.weights[7, 0] = 0, 1e20
    assert_close(rows.scores(backend_device), rows.expected_scores(200))


def test_the_error_is_small_beside_the_products_where_the_relu_leaves_nothing(backend_device):
    rows = Ragged([(0, 200)] * 3, exact=False)
    rows.q, rows.keys = rows.q.float().abs().to(FP8), (-rows.keys.float().abs()).to(FP8)
    assert not rows.scores(backend_device, batch_invariant=True).any()
    assert rows.select(backend_device, 9, batch_invariant=True).tolist() == [[*range(9)]] * 3
    got = rows.scores(backend_device)
    rows.keys, rows.weights = (-rows.keys.float()).to(FP8), rows.weights.abs()
    assert (got.abs() <= 2**-10 * rows.expected_scores(200)).all()


@pytest.mark.parametrize("heads", [32, 64])
def test_a_row_of_nan_or_zeros_leaves_its_neighbours_alone(backend_device, heads):
    rows = Ragged([(0, 100)] * 8, heads=heads)
    rows.q[1, 3, 77], rows.weights[2, 5], rows.weights[4] = math.nan, math.nan, 0
    got, want = rows.scores(backend_device), rows.expected_scores(100).float()
    assert want[1:3].isnan().all()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("step", [1, 3])
def test_it_writes_nothing_beyond_a_range(backend_device, dtype, step):
    rows = Ragged(RANGES, 531, 4, 32)
    out = GuardedOutput(len(RANGES), 150, dtype, backend_device, offset=3, gap=5, step=step)
    got = rows.scores(backend_device, max_length=150, out=out.view)
    out.assert_surroundings_untouched()
    want = rows.expected_scores(150, math.nan).to(dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_operands_of_any_layout(device):
    rows = Ragged(RANGES, 531, 6, 32)
    q, (keys, scales), weights, starts, ends = rows.arguments(device)
    q = embed(q.flatten(1), offset=3).unflatten(1, (6, 32))
    pair = QuantizedTensor(embed(keys, step=2), embed(scales[:, None], offset=1, gap=1), 32)
    weights = embed(weights.bfloat16(), step=2)
    got = indexer.scores(q, pair, weights, starts.long(), embed(ends[None], step=3)[0])
    assert torch.equal(got.cpu(), rows.expected_scores(531).float())


def test_a_page_has_its_scales_after_all_its_keys(backend_device):
    for page_keys in (64, 256):
        scales = torch.arange(1.0, page_keys + 1)
        cache = torch.ones(1, page_keys * 132).to(FP8).view(torch.uint8)
        cache[0, page_keys * 128 :] = scales.view(torch.uint8)
        rows = Paged([page_keys], heads=1, page_keys=page_keys)
        rows.q, rows.weights = torch.ones(1, 1, 1, 128).to(FP8), torch.ones(1, 1)
        rows.cache, rows.table = cache.view(1, page_keys, 1, 132), torch.tensor([[0]])
        assert torch.equal(rows.scores(backend_device)[0], 128 * scales)


def test_each_head_is_rectified_before_the_sum(backend_device):
    rows = Ragged([(0, 1)] * 2, heads=2)
    rows.q = torch.tensor([1.0, -1.0])[:, None].expand(2, 2, 128).to(FP8)
    rows.keys, rows.scales = torch.ones(1, 128).to(FP8), torch.ones(1)
    rows.weights = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])
    assert rows.scores(backend_device).tolist() == [[128], [-128]]


@pytest.mark.large
def test_pages_beyond_32_bits_in_a_view(backend_device):
    stride, scales = 1_002_240, torch.arange(1.0, 65).repeat(2)
    storage = torch.empty(8448 + 2144 * stride, dtype=torch.uint8, device=backend_device)
    cache = storage.as_strided((2144, 64, 1, 132), (stride, 132, 132, 1), 8448)
    cache[2142:] = pages_of(torch.ones(128, 128).to(FP8), scales, 64)
    q, weights = torch.ones(1, 1, 1, 128).to(FP8), torch.ones(1, 1)
    q, *rest = (
        each.to(backend_device)
        for each in (q, weights, torch.tensor([128]), torch.tensor([[2142, 2143]]))
    )
    assert torch.equal(indexer.scores_paged(q, cache, *rest)[0].cpu(), 128 * scales)


def test_one_length_stands_for_the_last_token(backend_device):
    rows = Paged([65, 2], tokens=3, heads=2)
    q, cache, weights, lengths, table = rows.arguments(backend_device)
    for last in (lengths[:, -1], lengths[:, -1:]):
        got = indexer.scores_paged(q, cache, weights, last, table).cpu()
        assert got.isfinite().sum(1).tolist() == [63, 64, 65, 0, 1, 2]
        assert torch.equal(got, rows.expected_scores(got.shape[1]).float())


@pytest.mark.parametrize("contexts", [[0] * 32, [0] * 31 + [1]])
def test_little_or_no_work(backend_device, contexts):
    rows = Paged(contexts)
    assert_exact(rows, backend_device)
    assert torch.equal(rows.select(backend_device, 1), rows.expected_best(1))


def test_no_rows_and_no_keys(device):
    assert Ragged([], 5).scores(device).shape == (0, 5)
    assert Ragged([], 5).select(device, 3).shape == (0, 3)
    assert Ragged([(0, 9)], 0).select(device, 3).tolist() == [[-1] * 3]
    assert Ragged([(0, 9)]).select(device, 0).shape == (1, 0)
    q, cache, weights, lengths, table = Paged([5], 2).arguments(device)
    assert indexer.select_paged(q[:0], cache, weights[:0], lengths[:0], table[:0]).numel() == 0
    assert indexer.select_paged(q[:, :0], cache, weights[:0], lengths[:, 0], table).numel() == 0


@pytest.mark.parametrize("k", [1, 64, 199, 2048])
def test_selection(backend_device, k):
    for rows in (Ragged(RANGES, 531, 2, 16), Paged([65, 0, 200, 2300], 3, 2, 16)):
        assert torch.equal(rows.select(backend_device, k), rows.expected_best(k))
        assert torch.equal(rows.select(backend_device, k, max_length=70), rows.expected_best(k, 70))


def test_a_short_row_ignores_the_rest_of_its_page(backend_device):
    out = torch.full((1, 2048), 7, dtype=torch.int32, device=backend_device)
    assert Paged([70]).select(backend_device, 2048, out=out).tolist() == [
        [*range(70), *[-1] * 1978]
    ]


HARD_SCORES = {
    "normal": torch.randn,
    "equal": torch.ones,
    "two values": lambda n: torch.randint(2, (n,)),
    "narrow": lambda n: 1 + torch.randint(50, (n,)) * 2.0**-23,
    "rising": torch.arange,
    "falling": lambda n: -torch.arange(n),
    "negative": lambda n: -torch.rand(n),
    "mostly zeros": lambda n: (torch.randn(n) - 2).relu(),
    "of every size": lambda n: torch.randn(n) * torch.exp2(torch.randint(-140, 120, (n,))),
    "few outliers": lambda n: 1 + torch.rand(n) / 1000 + (torch.rand(n) < 0.002) * torch.randn(n),
    "both zeros": lambda n: torch.randn(n) * 0,
    # A sample at even distances sees only the best of the first, and none of the second.
    "sampled": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 128 < 4),
    "hidden": lambda n: torch.randn(n) - 9 * (torch.arange(n) % 128 < 4),
    "special": lambda n: torch.tensor([math.nan, -math.inf] * 99 + [math.inf, -1e-40, 1e-40])[
        torch.randint(201, (n,))
    ],
}


@pytest.mark.parametrize("kind", HARD_SCORES)
@pytest.mark.parametrize(
    ("count", "k"), [(2049, 2048), (8192, 512), (8193, 2048), (65536, 2048), (70001, 8192)]
)
def test_selection_is_exact_on_hard_scores(device, kind, count, k):
    rows = with_scores(HARD_SCORES[kind](count))
    assert torch.equal(rows.select(device, k), rows.expected_best(k))


@pytest.mark.parametrize("kind", ["normal", "two values", "rising", "sampled", "hidden"])
@pytest.mark.parametrize("count", [7, 25, 60, 70, 140])
def test_long_rows_beside_short_ones(device, kind, count):
    """The fewer the rows, the more blocks share each. Their parts end anywhere in a quad."""
    ends = [65_536, 100, 8192, 8193, 0, 16_385, 33_003] + [1025] * (count - 7)
    rows = with_scores(HARD_SCORES[kind](max(ends)), ends)
    for most in (None, 8192, 4096):
        got = rows.select(device, 500, max_length=most)
        assert torch.equal(got, rows.expected_best(500, most))


@pytest.mark.parametrize("kind", HARD_SCORES)
@pytest.mark.parametrize("count", [4096, 8192])
def test_many_short_rows(device, kind, count):
    rows = with_scores(HARD_SCORES[kind](count), list(range(count, 0, -count // 150)))
    for k in (3, count // 2):
        assert torch.equal(rows.select(device, k), rows.expected_best(k))


@pytest.mark.parametrize("kind", ["normal", "equal", "rising", "sampled", "hidden"])
@pytest.mark.parametrize(("count", "k"), [(140_001, 2048), (140_001, 8192), (530_002, 1)])
def test_a_row_that_even_a_cluster_must_sample(device, kind, count, k):
    rows = with_scores(HARD_SCORES[kind](count))
    assert torch.equal(rows.select(device, k), rows.expected_best(k))


@pytest.mark.parametrize("tokens", [1, 3])
def test_selection_in_several_batches(device, tokens):
    """With room for four million keys, seven rows fill the workspace."""
    rows = Paged([300, 0, 70, 500, 9, 64, 129, 400], tokens, 2, 16)
    rows.table = torch.nn.functional.pad(rows.table, (0, 2**16 - rows.table.shape[1]))
    assert torch.equal(rows.select(device, 50), rows.expected_best(50))


def test_ragged_selection_in_several_batches(device):
    rows = Ragged([(start, start + 90) for start in range(0, 299_000, 1300)], 300_000, 2, 16)
    assert torch.equal(rows.select(device, 50), rows.expected_best(50))


def test_it_compiles_whole(device):
    rows = Paged([65, 200], 2, 4, 32)

    def step(q, cache, weights, lengths, table, new_keys, slots, offsets):
        indexer.store(new_keys, cache, slots)
        keys = indexer.gather(cache, table, offsets, 265)
        starts = offsets[:-1].repeat_interleave(2)
        ragged = q.flatten(0, 1), keys, weights, starts, starts + lengths.flatten()
        paged = q, cache, weights, lengths, table
        calls = indexer.scores(*ragged, max_length=200), indexer.scores_paged(*paged)[:, :200]
        return *calls, indexer.select(*ragged, 20), indexer.select_paged(*paged, 20)

    arguments = rows.arguments(device)
    slots, offsets = arguments[-1][:, 0] * 64, torch.tensor([0, 65, 265], device=device)
    rest = torch.randn(2, 32, device=device), slots, offsets
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments, *rest)
    assert all(map(torch.equal, got, step(*arguments, *rest)))
    assert torch.equal(got[0], got[1])
    assert torch.equal(got[2], got[3])


@pytest.mark.gpu
def test_a_replay_follows_new_lengths(gpu_backend):
    rows = Paged([9000, 70, 3000], 2)
    q, cache, weights, lengths, table = rows.arguments("cuda")
    captured, graph = torch.zeros_like(lengths), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = indexer.select_paged(q, cache, weights, captured, table)
    graph.replay()
    assert (got == -1).all()
    captured.copy_(lengths)
    graph.replay()
    assert torch.equal(got.cpu(), rows.expected_best(2048))


def assert_follows_a_late_write(rows, name, stale):
    """Scoring starts while a selection runs, which only at its end writes those rising indices."""
    right = getattr(rows, name).flatten()
    writer = with_scores(torch.zeros(2**20).index_fill(0, right.long(), 1)).arguments("cuda")
    want = rows.scores("cpu", max_length=4000)
    setattr(rows, name, late := getattr(rows, name).cuda().contiguous())
    operands, out = rows.arguments("cuda"), torch.empty_like(want, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        late.fill_(stale)
        out.fill_(-math.inf)
        indexer.select(*writer, len(right), out=late.view(1, -1))
        rows.score_call(*operands, max_length=4000, out=out)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out.cpu(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("stale", [0, 33, 1500, 2**30])
@pytest.mark.parametrize(("tokens", "page_keys"), [(1, 64), (1, 32), (2, 32), (4, 64)])
def test_a_replay_follows_lengths_that_the_launch_before_writes(stale, tokens, page_keys):
    rows = Paged([70, 900, 2500, 4000], tokens, page_keys=page_keys)
    rows.lengths = rows.lengths[:, -1]
    assert_follows_a_late_write(rows, "lengths", stale)


@pytest.mark.gpu
@pytest.mark.parametrize("stale", [0, 150])
@pytest.mark.parametrize("count", [4, 2100])
def test_a_replay_follows_ends_that_the_launch_before_writes(stale, count):
    rows = Ragged([(0, 200 + row) for row in range(count)], heads=4, width=16)
    assert_follows_a_late_write(rows, "ends", stale)


@pytest.mark.gpu
def test_a_replay_follows_a_block_table_that_the_launch_before_writes():
    rows = Paged([3968])
    rows.table = rows.table[:, :-1].sort().values
    assert_follows_a_late_write(rows, "table", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("wild", [-(2**62), -1, 2**31 - 1, 2**62])
def test_wild_indices_stay_within_the_buffers(gpu_backend, wild):
    rows = Paged([200, 200, 200], 2)
    want = rows.expected_best(50)[4:]
    rows.lengths, rows.table = rows.lengths.long(), rows.table.long()
    rows.lengths[0], rows.table[1] = wild, wild
    got = rows.select("cuda", 50)
    assert torch.equal(got[4:], want)
    assert -1 <= got.min() <= got.max() < 64 * rows.table.shape[1]
