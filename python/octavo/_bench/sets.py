"""The benchmark's sets of cases, with their peers' recorded times."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources

from octavo._bench.cases import (
    Case,
    CpuCase,
    DenseCase,
    FourBitCase,
    GpuCase,
    GroupedCase,
    IndexerCase,
    LinearCase,
    MoeCase,
    ProductCase,
    StackCase,
    W4A8Case,
)
from octavo._bench.shapes import BANDS, Layer, Shape, draw_shapes

# Each of these schemes has a set for each band of row counts, on the shapes in linear_cases.csv.
LINEAR_SCHEMES = (
    "channel",
    "int8",
    "channel_bf16",
    "block_bf16",
    "block64_bf16",
    "mxfp8_bf16",
    "int8_bf16",
)
RECORDED_SCHEME = "channel"  # That file's peers run only this one.
RIVALS = {"int8": "channel"}  # The same bytes and the same arithmetic should take the same time.
DRAWN_SHAPES = 20


@cache
def load_cases() -> tuple[Case, ...]:
    kinds = (_dense, _linear, _four_bit, _grouped, _moe, _w4a8, _indexer, _stacks, _cpu)
    return tuple(case for kind in kinds for case in kind())


def cases_of(sets: Sequence[str]) -> list[Case]:
    return [case for name in _lightest_first(sets) for case in _members(name)]


def with_shapes(sets: Sequence[str], shapes: Sequence[Shape]) -> list[Case]:
    """Cases like those of the sets, in each of their schemes."""
    patterns = [each for name in _lightest_first(sets) for each in _patterns(name)]
    return list(itertools.starmap(_reshaped, itertools.product(patterns, shapes)))


def drawn_cases(sets: Sequence[str], seed: int) -> list[Case]:
    """For one seed, the sets of a band all get the same shapes. A set's schemes take turns."""
    cases: list[Case] = []
    for name in _lightest_first(sets):
        patterns = itertools.cycle(_patterns(name))
        for band in _bands(name):
            shapes = draw_shapes(band, seed, DRAWN_SHAPES, benchmark_layers())
            cases += [_reshaped(next(patterns), shape) for shape in shapes]
    return cases


def benchmark_layers() -> set[Layer]:
    """The N and K of every GPU case with one matmul. Drawn shapes and the sweep avoid them."""
    kinds = (ProductCase, GroupedCase)
    return {(case.n, case.k) for case in load_cases() if isinstance(case, kinds)}


def _members(name: str) -> list[Case]:
    return [case for case in load_cases() if case.set == name]


def _lightest_first(sets: Sequence[str]) -> list[str]:
    """Heavy arithmetic lowers a GPU's clock, and would slow the cases that follow."""

    def operations(name: str) -> float:
        return max(case.work[1] if isinstance(case, GpuCase) else 0 for case in _members(name))

    return sorted((name for name in SETS if name in sets), key=operations)


def _products(name: str) -> list[ProductCase]:
    products = [case for case in _members(name) if isinstance(case, ProductCase) and case.n]
    if not products:
        raise ValueError(f"--sets: expected sets of dense GPU matmuls for other shapes, got {name}")
    return products


def _patterns(name: str) -> list[ProductCase]:
    """One case for each of the set's schemes."""
    return list({getattr(case, "scheme", None): case for case in _products(name)}.values())


def _bands(name: str) -> list[str]:
    """The one that the set is named for, or else all that it has cases in."""
    rows = [case.m for case in _products(name)]
    return [band for band in BANDS if name.endswith(band)] or [
        band for band, (least, most) in BANDS.items() if any(least <= m <= most for m in rows)
    ]


def _reshaped(pattern: ProductCase, shape: Shape) -> Case:
    """No peer has a recorded time for it."""
    m, n, k = shape
    return replace(pattern, m=m, n=n, k=k, recorded_us={})


def _dense() -> Iterator[Case]:
    for row in _read("cases.csv"):
        name, (m, n, k, block) = row.pop("set"), _sizes(row, "m", "n", "k", "block")
        yield (case := DenseCase(name, m, n, k, block, recorded_us=_times(row)))
        if name == "dense_decode":
            yield replace(case, set="dense_constant", constant_weights=True)


def _linear() -> Iterator[Case]:
    for scheme in LINEAR_SCHEMES:
        for row in _read("linear_cases.csv"):
            name, (m, n, k) = f"{scheme}_{row.pop('band')}", _sizes(row, "m", "n", "k")
            recorded = _times(row) if scheme == RECORDED_SCHEME else {}
            yield LinearCase(name, m, n, k, scheme, RIVALS.get(scheme), recorded_us=recorded)


def _four_bit() -> Iterator[Case]:
    for row in _read("w4_cases.csv"):
        name, scheme, (m, n, k) = row.pop("set"), row.pop("scheme"), _sizes(row, "m", "n", "k")
        yield FourBitCase(name, m, n, k, scheme, recorded_us=_times(row))


def _grouped() -> Iterator[Case]:
    for row in _read("grouped_cases.csv"):
        name, counts = row.pop("set"), tuple(map(int, row.pop("counts").split()))
        n, k = _sizes(row, "n", "k")
        yield GroupedCase(name, counts, n, k, recorded_us=_times(row))


def _moe() -> Iterator[Case]:
    for row in _read("moe_cases.csv"):
        name, model, scheme = row.pop("set"), row.pop("model"), row.pop("scheme")
        tokens, hidden, width, experts, choices = _sizes(
            row, "tokens", "hidden", "width", "experts", "choices"
        )
        case = MoeCase(name, model, tokens, hidden, width, experts, choices, scheme)
        yield replace(case, recorded_us=_times(row))
        if tokens >= 1024:
            yield replace(case, set="moe_skewed", is_skewed=True)
        if scheme == "block" and tokens in (1, 16, 128, 4096):
            yield replace(case, set="moe", beside_bf16=True)


def _w4a8() -> Iterator[Case]:
    for row in _read("w4a8_cases.csv"):
        name, (m, n, k) = row.pop("set"), _sizes(row, "m", "n", "k")
        yield W4A8Case(name, m, n, k, recorded_us=_times(row))


def _indexer() -> Iterator[Case]:
    for row in _read("indexer_cases.csv"):
        name, (requests, tokens, keys) = row.pop("set"), _sizes(row, "requests", "tokens", "keys")
        is_paged, selected = name.endswith("decode"), 2048 if name.startswith("select") else 0
        yield IndexerCase(name, requests, tokens, keys, is_paged, selected, recorded_us=_times(row))
    shapes = (1, 1, 8192), (1, 1, 131072), (128, 1, 32768), (1, 2048, 8192), (1, 2048, 32768)
    for shape, spread in itertools.product(shapes, ("normal", "equal", "crowded", "rising")):
        yield IndexerCase("select_hard", *shape, shape[1] == 1, 2048, spread=spread)


def _stacks() -> Iterator[Case]:
    for form, batch in itertools.product(("fp8", "w4a8"), (1, 16)):
        yield StackCase(f"llama_{form}_linears", form, batch, False)
        yield StackCase("llama_step", form, batch, True)


def _cpu() -> Iterator[Case]:
    for form in ("fp8", "w4a8"):
        yield from (CpuCase("cpu_quantize", m, 0, 4096, form) for m in (256, 4096))
    for form in ("fp8", "w4a8", "int4", "mxfp4", "nvfp4"):
        for phase, m in (("decode", 1), ("prefill", 256)):
            for n, k in ((4096, 4096), (14336, 4096), (4096, 14336)):  # Llama-3-8B's.
                yield CpuCase(f"cpu_{form}_{phase}", m, n, k, form)


def _read(name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(resources.files("octavo._bench").joinpath(name).read_text().splitlines())


def _sizes(row: dict[str, str], *columns: str) -> list[int]:
    """Takes the columns out of the row, which is to be left with only times."""
    return [int(row.pop(column)) for column in columns]


def _times(row: dict[str, str]) -> dict[str, float]:
    return {peer: float(time) for peer, time in row.items() if time}


GPU_SETS = tuple(dict.fromkeys(case.set for case in load_cases() if isinstance(case, GpuCase)))
CPU_SETS = tuple(dict.fromkeys(case.set for case in load_cases() if isinstance(case, CpuCase)))
SETS = GPU_SETS + CPU_SETS
