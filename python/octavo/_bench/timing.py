"""Times calls as an inference engine makes them: back to back, on weights that are not in cache."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

ROTATION_BYTES = 256_000_000  # Five times an H100's L2.
LEAST_CALLS = 8
MOST_CALLS = 256
LONGEST_ROUND_SECONDS = 0.2


def rotation_length(bytes_per_copy: int, total: int = ROTATION_BYTES) -> int:
    """How many copies of an operand to cycle through, so that none is still cached."""
    return min(max(math.ceil(total / max(bytes_per_copy, 1)), 2), MOST_CALLS)


class GraphTimer:
    """A CUDA graph of the calls, repeated to at least `LEAST_CALLS`."""

    def __init__(self, calls: Sequence[Call]) -> None:
        repeated = list(calls) * math.ceil(LEAST_CALLS / len(calls))
        self._count = len(repeated)
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which costs far more than this.
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                for call in repeated:
                    call()
            finally:
                self._graph.capture_end()

    def measure(self) -> float:
        """Microseconds a call. The first replay is not timed, and hides the others' launches."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        self._graph.replay()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (2 * self._count)


class ClockTimer:
    """For the CPU, where a call returns when its work is done."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = itertools.cycle(calls)
        self._lap = len(calls)

    def measure(self) -> float:
        """A lap of the calls. If that is cut short, the next goes on from there."""
        start, count, elapsed = time.perf_counter(), 0, 0.0
        while count < self._lap and elapsed < LONGEST_ROUND_SECONDS:
            next(self._calls)()
            count, elapsed = count + 1, time.perf_counter() - start
        return elapsed * 1e6 / count


def race(
    contenders: Mapping[str, Sequence[Call]], device: torch.device, rounds: int = 7
) -> dict[str, float]:
    """Each contender's median microseconds a call. They take turns, and so share any drift."""
    timer = GraphTimer if device.type == "cuda" else ClockTimer
    timers = {name: timer(calls) for name, calls in contenders.items()}
    turns = [{name: each.measure() for name, each in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in timers}


def host_microseconds(call: Call, calls: int = 200, rounds: int = 7) -> float:
    """The time to queue one GPU call. A round is too short to fill CUDA's queue and block."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        times.append(ClockTimer([call] * calls).measure())
    return statistics.median(times)
