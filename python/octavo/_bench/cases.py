"""The benchmark's shapes, from published models, and the physical limit of each."""

import csv
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import resources

import torch
from torch import Tensor

# Measured on an H100 80GB HBM3 at 700 W, as were the peers' times in the CSV files.
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"
BYTES_PER_MICROSECOND = 3.13e6
OPERATIONS_PER_MICROSECOND = 1.5e9

GPU_SETS = (
    "quantize",
    "dense_decode",
    "dense_constant",
    "dense_mid",
    "dense_prefill",
    "grouped_decode",
    "grouped_prefill",
    "moe",
    "w4a8_decode",
    "w4a8_mid",
    "w4a8_prefill",
    "llama_fp8_linears",
    "llama_w4a8_linears",
    "llama_step",
)
CPU_SETS = (
    "cpu_quantize",
    "cpu_fp8_decode",
    "cpu_fp8_prefill",
    "cpu_w4a8_decode",
    "cpu_w4a8_prefill",
)
SETS = GPU_SETS + CPU_SETS


@dataclass(frozen=True)
class Case(ABC):
    set: str
    recorded_us: dict[str, float] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def label(self) -> str: ...


@dataclass(frozen=True)
class CpuCase(Case):
    """A layer on bf16 activations, or their quantising alone if `n` is 0."""

    m: int
    n: int
    k: int
    format: str = "fp8"

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" if self.n else f"{self.m}x{self.k} {self.format}"


class GpuCase(Case):
    @property
    @abstractmethod
    def work(self) -> tuple[float, float]:
        """The bytes that must move, and the operations."""

    @property
    def limit_us(self) -> float:
        """The time for an H100 to move each byte once, or to do the arithmetic if that is more."""
        moved, operations = self.work
        return max(moved / BYTES_PER_MICROSECOND, operations / OPERATIONS_PER_MICROSECOND)


def _quantized_bytes(rows: int, cols: int, block: tuple[int, int]) -> int:
    return rows * cols + 4 * math.ceil(rows / block[0]) * math.ceil(cols / block[1])


@dataclass(frozen=True)
class DenseCase(GpuCase):
    """`[m, k]` bf16 values to quantise if `n` is 0, and otherwise a matmul with bf16 output."""

    m: int
    n: int
    k: int
    block: int = 128
    constant_weights: bool = False

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" if self.n else f"{self.m}x{self.k}/{self.block}"

    @property
    def work(self) -> tuple[float, float]:
        m, n, k, block = self.m, self.n, self.k, self.block
        codes = _quantized_bytes(m, k, (1, block)) + _quantized_bytes(n, k, (block, block))
        return codes + 2 * m * (n or k), 2 * m * n * k


@dataclass(frozen=True)
class W4A8Case(GpuCase):
    """Per-group weights, with fp16 scales and output."""

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> tuple[float, float]:
        m, n, k = self.m, self.n, self.k
        return m * k + n * k * (1 / 2 + 2 / 128) + 2 * (m * n + m + n), 2 * m * n * k


@dataclass(frozen=True)
class GroupedCase(GpuCase):
    """Each expert multiplies its count of rows by `[n, k]` weights."""

    counts: tuple[int, ...]
    n: int
    k: int

    @property
    def label(self) -> str:
        experts = len(self.counts)
        return f"{experts} of {sum(self.counts) / experts:.0f}x{self.n}x{self.k}"

    @property
    def work(self) -> tuple[float, float]:
        parts = [DenseCase(self.set, m, self.n, self.k).work for m in self.counts if m]
        return sum(moved for moved, _ in parts), sum(operations for _, operations in parts)


@dataclass(frozen=True)
class MoeCase(GpuCase):
    """A whole layer. Its limit counts only the active experts' weights as bytes."""

    model: str
    tokens: int
    hidden: int
    width: int
    experts: int
    choices: int = 8

    @property
    def label(self) -> str:
        return f"{self.model}, {self.tokens}"

    @cached_property
    def ids(self) -> Tensor:
        """Each token's choices, all experts being equally likely. The active ones come first."""
        random = torch.Generator().manual_seed(0)
        scores = torch.rand(self.tokens, self.experts, generator=random)
        ids: Tensor = scores.topk(self.choices).indices.unique(return_inverse=True)[1]
        return ids

    @property
    def active(self) -> int:
        return int(self.ids.max()) + 1

    @property
    def work(self) -> tuple[float, float]:
        weights = self.active * _quantized_bytes(3 * self.width, self.hidden, (128, 128))
        return weights, 2 * self.tokens * self.choices * 3 * self.width * self.hidden


@dataclass(frozen=True)
class StackCase(GpuCase):
    """A decode step of some layers, Llama-3-8B's by default. Its limit counts only the weights."""

    format: str
    batch: int
    whole: bool
    """With the norms, the attention and the gate. Otherwise the linear layers alone."""
    layers: int = 4
    hidden: int = 4096
    width: int = 14336
    cached_tokens: int = 1024

    @property
    def label(self) -> str:
        return f"{self.format}, batch {self.batch}"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """q, k and v are fused, with a quarter as many heads for k and v. So are gate and up."""
        hidden, width = self.hidden, self.width
        return [(hidden * 3 // 2, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)]

    @property
    def work(self) -> tuple[float, float]:
        kind = DenseCase if self.format == "fp8" else W4A8Case
        parts = [kind(self.set, self.batch, n, k).work for n, k in self.shapes * self.layers]
        return sum(moved for moved, _ in parts), sum(operations for _, operations in parts)


def load_cases() -> list[Case]:
    cases: list[Case] = []
    for row in _read("cases.csv"):
        name = row.pop("set")
        m, n, k, block = (int(row.pop(key)) for key in ("m", "n", "k", "block"))
        cases.append(case := DenseCase(name, m, n, k, block, recorded_us=_times(row)))
        if name == "dense_decode":
            cases.append(replace(case, set="dense_constant", constant_weights=True))
    for row in _read("grouped_cases.csv"):
        name, counts = row.pop("set"), tuple(map(int, row.pop("counts").split()))
        n, k = int(row.pop("n")), int(row.pop("k"))
        cases.append(GroupedCase(name, counts, n, k, recorded_us=_times(row)))
    models = {"Qwen3-30B-A3B": (2048, 768, 128), "DeepSeek-V3 / 8": (7168, 256, 256)}
    for model, sizes in models.items():
        cases += [MoeCase("moe", model, tokens, *sizes) for tokens in (1, 16, 128, 4096)]
    for row in _read("w4a8_cases.csv"):
        name = row.pop("set")
        m, n, k = (int(row.pop(key)) for key in ("m", "n", "k"))
        cases.append(W4A8Case(name, m, n, k, recorded_us=_times(row)))
    for form, batch in itertools.product(("fp8", "w4a8"), (1, 16)):
        cases += [
            StackCase(f"llama_{form}_linears", form, batch, False),
            StackCase("llama_step", form, batch, True),
        ]
    return cases + list(_cpu_cases())


def benchmark_layers() -> set[tuple[int, int]]:
    """The N and K of every GPU case with one matmul. Drawn shapes and the sweep avoid them."""
    kinds = (DenseCase, W4A8Case, GroupedCase)
    return {(case.n, case.k) for case in load_cases() if isinstance(case, kinds)}


def _cpu_cases() -> Iterator[CpuCase]:
    for form in ("fp8", "w4a8"):
        yield from (CpuCase("cpu_quantize", m, 0, 4096, form) for m in (256, 4096))
        for phase, m in (("decode", 1), ("prefill", 256)):
            for n, k in ((4096, 4096), (14336, 4096), (4096, 14336)):  # Llama-3-8B's.
                yield CpuCase(f"cpu_{form}_{phase}", m, n, k, form)


def _read(name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(resources.files("octavo._bench").joinpath(name).read_text().splitlines())


def _times(row: dict[str, str]) -> dict[str, float]:
    return {peer: float(time) for peer, time in row.items() if time}
