"""A case's result, and the checks that a contender passes before it is timed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from octavo._bench.cases import Case, GpuCase
from octavo._bench.timing import Call

Entries = dict[str, Sequence[Call]]
Entry = TypeVar("Entry")

ROW_TOLERANCE = 4e-3  # One rounding to bf16, and Hopper's 14-bit sums.


class WrongResultError(RuntimeError):
    """A contender's result is outside the tolerance."""


@dataclass
class Result:
    case: Case
    plan: str = ""
    octavo_us: float = 0
    live_us: dict[str, float] = field(default_factory=dict)
    recorded_us: dict[str, float] = field(default_factory=dict)
    """From another run. Where the case has an anchor, scaled by its time now over its time then."""
    context_us: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def limit_us(self) -> float | None:
        return self.case.limit_us if isinstance(self.case, GpuCase) else None

    @property
    def peers_us(self) -> dict[str, float]:
        return self.recorded_us | self.live_us

    @property
    def best_peer(self) -> str | None:
        return min(self.peers_us, key=self.peers_us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.peers_us.values()) / self.octavo_us if self.peers_us else None


def sample_rows(rows: int, most: int = 256) -> slice:
    """The rows to check. They include the last, and an odd step reaches every place in a tile."""
    step = math.ceil(rows / most) | 1
    return slice((rows - 1) % step, None, step)


def row_error(got: Tensor, expected: Tensor) -> float:
    """The worst row's, relative to its norm."""
    return float(((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def check_rows(got: Tensor, expected: Tensor, tolerance: float = ROW_TOLERANCE) -> None:
    worst = row_error(got, expected)
    if not worst <= tolerance:
        raise WrongResultError(f"a row is off by {worst:.1e}")


def admit(result: Result, entrants: Mapping[str, Callable[[], Entry]]) -> dict[str, Entry]:
    """A peer that fails or is wrong sits the case out. If Octavo does, the case has no result."""
    entries = {}
    for name, prepare in entrants.items():
        try:
            entries[name] = prepare()
        except Exception as error:
            if name == "octavo":
                raise RuntimeError(f"{result.case.label}: {error}") from error
            reason = str(error).partition("\n")[0]
            result.failures[name] = f"{type(error).__name__}: {reason}"
    return entries
