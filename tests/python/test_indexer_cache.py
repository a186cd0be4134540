"""Keys on their way into the indexer's cache and out of it, and the indexer's errors."""

import math

import pytest
import torch

import octavo
from indexed import Paged, Ragged
from octavo import indexer
from support import FLOATS, FP8, assert_same_bits, embed, expected_quantization


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("width", [48, 128])
def test_store(backend_device, dtype, scale_format, width):
    keys = (torch.randn(11, width) * torch.logspace(-6, 3, 11)[:, None]).to(dtype)
    slots = torch.tensor([0, 63, -1, 64, 191, 5, -7, 130, 131, 1, 100])
    pitch = 64 * (width + 4) + 32
    storage = torch.full((3, pitch), 0xAB, dtype=torch.uint8)
    got = storage.to(backend_device, copy=True)
    cache = got[:, :-32].unflatten(1, (64, 1, -1))
    on_device = embed(keys.to(backend_device), offset=1, step=2), cache, slots.to(backend_device)
    indexer.store(*on_device, scale_format=scale_format)

    want = expected_quantization(keys, (1, width), ue8m0=scale_format == "ue8m0")
    for slot, codes, scale in zip(slots.tolist(), want.codes, want.scales, strict=True):
        if slot >= 0:
            page, place = storage[slot // 64], slot % 64
            page[place * width :][:width] = codes.view(torch.uint8)
            page[64 * width + 4 * place :][:4] = scale.view(torch.uint8)
    assert torch.equal(got.cpu(), storage)


def test_a_key_with_nan_is_stored_as_quantize_would(backend_device):
    keys = torch.ones(1, 16, device=backend_device)
    keys[0, 3] = math.nan
    cache = torch.zeros(1, 4, 20, dtype=torch.uint8, device=backend_device)
    indexer.store(keys, cache, torch.tensor([0], device=backend_device))
    want = octavo.quantize(keys, None)
    assert cache.flatten()[:16].view(FP8).float().isnan().all()
    assert_same_bits(cache.flatten()[64:68].view(torch.float32), want.scales[0])


@pytest.mark.parametrize(("width", "page_keys"), [(128, 64), (48, 16)])
def test_gather(backend_device, width, page_keys):
    rows = Paged([65, 0, 0, 1, 200], width=width, page_keys=page_keys)
    _, cache, _, _, table = rows.arguments(backend_device)
    offsets = torch.tensor([2, 67, 67, 67, 68, 268], dtype=torch.int32, device=backend_device)
    blank = torch.full((270, width + 1), 7.0, device=backend_device)
    codes, scales = indexer.gather(cache, table, offsets, (blank[:, 1:].to(FP8), blank[:, 0]))
    for got, parts in zip((codes, scales), zip(*rows.requests, strict=True), strict=True):
        assert torch.equal(got[2:268].float().cpu(), torch.cat([each.float() for each in parts]))
        assert (got.float()[[0, 1, 268, 269]] == 7).all()
    fresh = indexer.gather(cache, table, offsets - 2, 266)
    assert_same_bits(fresh[0], codes[2:268])
    assert torch.equal(fresh[1], scales[2:268])


def changed(rows, **changes):
    for name, change in changes.items():
        setattr(rows, name, change(getattr(rows, name)))
    return rows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.Tensor.float}, "q: expected float8_e4m3fn, got Float"),
        ({"q": lambda q: q[0]}, "q: expected 3 axes"),
        ({"q": lambda q: q[..., :64]}, "q: expected heads of width 128 like the keys, got 64"),
        ({"q": lambda q: q[..., :24]}, "q: expected a width that is a multiple of 16"),
        ({"weights": lambda w: w[:, :3]}, r"weights: expected shape \[2, 64\], got \[2, 3\]"),
        (
            {"q": lambda q: q.repeat(1, 2, 1), "weights": lambda w: w.repeat(1, 2)},
            "weights: expected 1 to 64 heads, got 128",
        ),
        ({"scales": lambda s: s[:3]}, r"keys.scales: expected shape \[9, 1\], got \[3\]"),
        ({"scales": torch.Tensor.half}, "keys.scales: expected fp32, got Half"),
        ({"starts": lambda s: s[:1]}, r"starts: expected shape \[1, 2\], got \[1, 1\]"),
        ({"ends": torch.Tensor.float}, "ends: expected int32 or int64"),
    ],
)
def test_bad_ragged_arguments(device, changes, message):
    rows = changed(Ragged([(0, 9)] * 2), **changes)
    for call in (rows.scores, lambda device: rows.select(device, 4)):
        with pytest.raises(ValueError, match=message):
            call(device)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache": lambda c: c.view(torch.int8)}, "cache: expected uint8, got Char"),
        (
            {"cache": lambda c: c.flatten(1)},
            r"cache: expected shape \[pages, keys, 1, width \+ 4\]",
        ),
        ({"cache": lambda c: c[..., :68]}, "cache: expected contiguous pages"),
        ({"cache": lambda c: c[:, :3].clone()}, "cache: expected pages that start on multiples"),
        ({"lengths": lambda n: n.repeat(1, 2)}, r"lengths: expected shape \[2, 2\], got \[2, 4\]"),
        ({"table": lambda t: t[:1]}, r"block_table: expected shape \[2, 3\], got \[1, 3\]"),
        ({"lengths": lambda n: n + 200}, "lengths: expected at most the 192 keys .* request 0 has"),
        ({"table": lambda t: t - 9}, r"block_table: expected one of 4 pages, got -\d at \[0, 0\]"),
    ],
)
def test_bad_paged_arguments(device, changes, message, monkeypatch):
    monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    if device == "cuda" and "contiguous" in message:
        pytest.skip("a copy to the device makes the pages contiguous")
    out = torch.full((4, 5), 7, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=message):
        changed(Paged([70, 9], 2), **changes).select(device, 5, out=out)
    assert (out == 7).all()


def test_bad_options(device):
    rows = Ragged([(0, 9)] * 2)
    for options, message in [
        ({"k": 8193}, "k: expected at most 8192"),
        ({"k": -1}, "k: expected at least 0"),
        ({"k": 1, "max_length": -1}, "max_length: expected at least 0"),
        ({"k": 1, "max_sms": -1}, "max_sms: expected a positive count"),
        ({"k": 1, "out": torch.zeros(2, 3, device=device)}, r"out: expected shape \[2, 1\]"),
        ({"k": 3, "out": torch.zeros(2, 3, device=device)}, "out: expected int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            rows.select(device, **options)
    q, keys, weights, starts, ends = rows.arguments(device)
    with pytest.raises(
        ValueError, match="out: expected memory of its own, but it overlaps weights"
    ):
        indexer.scores(q, keys, weights, starts, ends, out=weights)
    with pytest.raises(ValueError, match="out: expected a matrix of at least 9 columns"):
        rows.scores(device, out=torch.zeros(2, 8, device=device))
    with pytest.raises(TypeError, match="keys: expected a pair of codes and scales, got Tensor"):
        indexer.scores(q, keys[0], weights, starts, ends)


def test_bad_slots_and_offsets(device, monkeypatch):
    monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    _, cache, _, _, table = Paged([70, 9]).arguments(device)
    before, keys = cache.clone(), torch.ones(2, 128, device=device)
    for slots, message in [([0, 256], "one of the cache's 256 slots"), ([3, 3], "got 3 twice")]:
        with pytest.raises(ValueError, match=f"slots: expected .*{message}"):
            indexer.store(keys, cache, torch.tensor(slots, device=device))
    assert torch.equal(cache, before)
    for offsets in ([0, 70, 69], [0, 70, 80], [-1, 70, 79]):
        with pytest.raises(ValueError, match="offsets: expected rising values within the 79 rows"):
            indexer.gather(cache, table, torch.tensor(offsets, device=device), 79)


@pytest.mark.gpu
@pytest.mark.parametrize("wild", [-(2**62), 256, 2**62])
def test_wild_slots_and_offsets_stay_within_the_buffers(wild):
    rows = Paged([70, 9])
    _, cache, _, _, table = rows.arguments("cuda")
    indexer.store(torch.ones(1, 128, device="cuda"), cache, torch.tensor([wild], device="cuda"))
    assert torch.equal(cache.cpu(), rows.cache)
    offsets = torch.tensor([0, 70, max(wild, 70)], device="cuda")
    assert torch.equal(
        indexer.gather(cache, table, offsets, 300)[1][:70].cpu(), rows.requests[0][1]
    )
