"""The kinds of case that the benchmark times, and the physical limit of each."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from octavo._bench.schemes import SCHEMES

# Measured on an H100 80GB HBM3 at 700 W, as were the peers' times in the CSV files.
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"
BYTES_PER_MICROSECOND = 3.13e6
OPERATIONS_PER_MICROSECOND = 1.5e9
BF16_OPERATIONS_PER_MICROSECOND = 0.8e9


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
    def operations_per_microsecond(self) -> float:
        return OPERATIONS_PER_MICROSECOND

    @property
    def limit_us(self) -> float:
        """The time for an H100 to move each byte once, or to do the arithmetic if that is more."""
        moved, operations = self.work
        return max(moved / BYTES_PER_MICROSECOND, operations / self.operations_per_microsecond)


def _quantized_bytes(rows: int, cols: int, block: tuple[int, int]) -> int:
    return rows * cols + 4 * math.ceil(rows / block[0]) * math.ceil(cols / block[1])


def _weight_bytes(name: str, n: int, k: int) -> float:
    scheme = SCHEMES[name]
    if not scheme.is_four_bit:
        return _quantized_bytes(n, k, scheme.block(k))
    group_bytes = (2 if scheme.weights == "int4" else 1) + scheme.has_zeros / 2
    return n * (k / 2 + math.ceil(k / scheme.block(k)[1]) * group_bytes)


def _operations_per_microsecond(name: str) -> float:
    quantized = SCHEMES[name].inputs != "none"
    return OPERATIONS_PER_MICROSECOND if quantized else BF16_OPERATIONS_PER_MICROSECOND


@dataclass(frozen=True)
class ProductCase(GpuCase):
    """`[m, k]` inputs by `[n, k]` weights."""

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class DenseCase(ProductCase):
    """`[m, k]` bf16 values to quantise if `n` is 0, and otherwise a matmul with bf16 output."""

    block: int = 128
    constant_weights: bool = False

    @property
    def label(self) -> str:
        return super().label if self.n else f"{self.m}x{self.k}/{self.block}"

    @property
    def work(self) -> tuple[float, float]:
        m, n, k, block = self.m, self.n, self.k, self.block
        codes = _quantized_bytes(m, k, (1, block)) + _quantized_bytes(n, k, (block, block))
        return codes + 2 * m * (n or k), 2 * m * n * k


@dataclass(frozen=True)
class LinearCase(ProductCase):
    """`linear` on bf16 inputs and 8-bit weights, so the time includes any quantiser's."""

    scheme: str
    rival: str | None = None
    """Another of Octavo's schemes, which runs as a peer."""

    @property
    def work(self) -> tuple[float, float]:
        m, n, k = self.m, self.n, self.k
        return _weight_bytes(self.scheme, n, k) + 2 * m * (n + k), 2 * m * n * k

    @property
    def operations_per_microsecond(self) -> float:
        return _operations_per_microsecond(self.scheme)


@dataclass(frozen=True)
class FourBitCase(LinearCase):
    """The same with INT4, MXFP4 or NVFP4 weights. A set has several schemes."""

    @property
    def label(self) -> str:
        return f"{self.scheme} {super().label}"


@dataclass(frozen=True)
class W4A8Case(ProductCase):
    """Per-group weights, with fp16 scales and output."""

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
    """A whole layer. Its limit's bytes are the inputs, the result and the active experts."""

    model: str
    tokens: int
    hidden: int
    width: int
    experts: int
    choices: int = 8
    scheme: str = "block"
    is_skewed: bool = False
    """One expert has half the choices, and the rest go to an eighth of the others."""
    beside_bf16: bool = False

    @property
    def label(self) -> str:
        return f"{self.model} {self.scheme}, {self.tokens}"

    @property
    def uniform_part(self) -> tuple[int, int]:
        """How many of a token's choices are drawn evenly, and from how many experts."""
        if self.is_skewed:
            return self.choices // 2, max(self.experts // 8, self.choices // 2)
        return self.choices, self.experts

    @property
    def operations_per_microsecond(self) -> float:
        return _operations_per_microsecond(self.scheme)

    @property
    def work(self) -> tuple[float, float]:
        choices, experts = self.uniform_part
        # The mean number of experts that some token chooses.
        active = experts * (1 - (1 - choices / experts) ** self.tokens) + self.is_skewed
        weights = active * _weight_bytes(self.scheme, 3 * self.width, self.hidden)
        moved = weights + 4 * self.tokens * self.hidden
        return moved, 2 * self.tokens * self.choices * 3 * self.width * self.hidden


@dataclass(frozen=True)
class IndexerCase(GpuCase):
    """Each request's last `tokens` rate its `keys`. The limit is that of the scores alone."""

    requests: int
    tokens: int
    keys: int
    is_paged: bool
    selected: int = 0
    """How many keys each token keeps, or 0 to return the scores."""
    heads: int = 64
    width: int = 128
    spread: str = ""
    """If there is one, all keys have the same codes, and their scales spread the scores so."""

    @property
    def label(self) -> str:
        return f"{self.requests} of {self.tokens}x{self.keys} {self.spread}".strip()

    @property
    def work(self) -> tuple[float, float]:
        pairs = self.requests * self.tokens * (self.keys - (self.tokens - 1) / 2)
        operands = self.requests * (self.keys + self.tokens * self.heads) * (self.width + 4)
        return operands + 4 * pairs, 2 * pairs * self.heads * self.width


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
