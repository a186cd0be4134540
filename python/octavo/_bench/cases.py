"""The benchmark's shapes, which are DeepSeek-V3's layers, and the physical limit of each."""

import csv
import math
from dataclasses import dataclass, field
from importlib import resources

# Measured on an H100 80GB HBM3 at 700 W, as were the peers' times in cases.csv.
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"
BYTES_PER_MICROSECOND = 3.13e6
OPERATIONS_PER_MICROSECOND = 1.5e9

SETS = ("quantize", "dense_decode", "dense_mid", "dense_prefill")


@dataclass(frozen=True)
class Case:
    """`[m, k]` bf16 values to quantise if `n` is 0, and otherwise a matmul with bf16 output."""

    set: str
    m: int
    n: int
    k: int
    block: int = 128
    recorded_us: dict[str, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" if self.n else f"{self.m}x{self.k}/{self.block}"

    @property
    def limit_us(self) -> float:
        """The time for an H100 to move each byte once, or to do the arithmetic if that is more."""
        m, n, k = self.m, self.n, self.k
        scales = 4 * (m + math.ceil(n / self.block)) * math.ceil(k / self.block)
        values = (m + n) * k + 2 * m * n if n else 3 * m * k
        return max(
            (values + scales) / BYTES_PER_MICROSECOND, 2 * m * n * k / OPERATIONS_PER_MICROSECOND
        )


def load_cases() -> list[Case]:
    text = resources.files("octavo._bench").joinpath("cases.csv").read_text()
    cases = []
    for row in csv.DictReader(text.splitlines()):
        name = row.pop("set")
        m, n, k, block = (int(row.pop(key)) for key in ("m", "n", "k", "block"))
        cases.append(Case(name, m, n, k, block, {p: float(t) for p, t in row.items() if t}))
    return cases
