"""Times calls as an inference engine makes them: back to back, on weights that are not in cache."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name")

ROTATION_BYTES = 256_000_000  # Five times an H100's L2.
LEAST_CALLS = 8
MOST_CALLS = 256
ROUNDS = 7
LONGEST_ROUND_SECONDS = 0.2
LONGEST_REST_SECONDS = 0.5


def rotation_length(bytes_per_copy: int, total: int = ROTATION_BYTES) -> int:
    """How many copies of an operand to cycle through, so that none is still cached."""
    return min(max(math.ceil(total / max(bytes_per_copy, 1)), 2), MOST_CALLS)


@functools.cache
def _capture_context(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream for all captures, and a graph that keeps their memory pool alive.

    With a pool of its own, each graph would ask the driver for memory, which takes longer than
    timing it does. Sharing is safe, as the graphs run one at a time and nobody reads their results.
    """
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device=torch.device("cuda", device))
    return stream, graph


class GraphTimer:
    """A CUDA graph of the calls, repeated to at least `least_calls`."""

    def __init__(self, calls: Sequence[Call], least_calls: int) -> None:
        repeated = list(calls) * math.ceil(least_calls / len(calls))
        self._count = len(repeated)
        self._graph = torch.cuda.CUDAGraph()
        stream, pool_owner = _capture_context(torch.cuda.current_device())
        # `torch.cuda.graph` would also empty the allocator's cache, which costs far more than this.
        with torch.cuda.stream(stream):
            self._graph.capture_begin(pool=pool_owner.pool())
            try:
                for call in repeated:
                    call()
            except Exception:
                _capture_context.cache_clear()  # A broken capture can leave its pool unusable.
                raise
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


Timer = GraphTimer | ClockTimer


def timer_for(calls: Sequence[Call], device: torch.device, least_calls: int = LEAST_CALLS) -> Timer:
    return GraphTimer(calls, least_calls) if device.type == "cuda" else ClockTimer(calls)


def take_turns(timers: Mapping[Name, Timer], rounds: int = ROUNDS) -> dict[Name, float]:
    """Each one's median microseconds a call.

    Taking turns makes them share any drift. The order is shuffled, because what ran just before
    changes the card's power state.
    """
    samples: dict[Name, list[float]] = {name: [] for name in timers}
    start = time.perf_counter()
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name].measure())
    if any(isinstance(timer, GraphTimer) for timer in timers.values()):
        # Heavy work lowers the clock for a while, which would slow whatever is timed next.
        time.sleep(min(time.perf_counter() - start, LONGEST_REST_SECONDS))
    return {name: statistics.median(each) for name, each in samples.items()}


def race(
    contenders: Mapping[str, Sequence[Call]], device: torch.device, rounds: int = ROUNDS
) -> dict[str, float]:
    timers = {name: timer_for(calls, device) for name, calls in contenders.items()}
    return take_turns(timers, rounds)


def host_microseconds(call: Call, calls: int = 200, rounds: int = ROUNDS) -> float:
    """The time to queue one GPU call. A round is too short to fill CUDA's queue and block."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        times.append(ClockTimer([call] * calls).measure())
    return statistics.median(times)
