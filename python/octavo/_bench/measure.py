"""Runs one case: checks every contender's result, then times them all."""

from collections.abc import Sequence
from functools import partial

import torch

import octavo
from octavo._bench import (
    contenders,
    cpu,
    dense,
    grouped,
    humming,
    indexer,
    layer,
    linear,
    stack,
    w4a8,
)
from octavo._bench.cases import (
    Case,
    CpuCase,
    DenseCase,
    FourBitCase,
    GroupedCase,
    IndexerCase,
    LinearCase,
    MoeCase,
    StackCase,
    W4A8Case,
)
from octavo._bench.operands import random_quantized
from octavo._bench.result import Result, admit
from octavo._bench.schemes import SCHEMES
from octavo._bench.timing import Call, host_microseconds, take_turns, timer_for


def compile_peers(cases: Sequence[Case], peers: Sequence[str], device: torch.device) -> None:
    """Left to each case in turn, this would take far longer than the timing does."""
    problems = []
    for case in cases:
        if isinstance(case, FourBitCase):
            problems.append((SCHEMES[case.scheme], (case.m, case.n, case.k)))
        elif isinstance(case, W4A8Case):
            problems += [(each, (case.m, case.n, case.k)) for each in w4a8.HUMMING_SCHEMES]
    if problems and "humming" in peers:
        humming.compile_ahead(problems, device)


def measure(case: Case, peers: Sequence[str], device: torch.device, use_recorded: bool) -> Result:
    result = Result(case)
    recorded = dict(case.recorded_us) if use_recorded else {}
    context = (contenders.ANCHOR, contenders.BF16)
    anchors = {name: recorded.pop(name) for name in context if name in recorded}
    recorded = {peer: time for peer, time in recorded.items() if contenders.competes(peer, device)}
    match case:
        case CpuCase():
            entries = cpu.entries(case, result)
        case DenseCase(n=0):
            entries = dense.quantize_entries(case, result, peers, device)
        case DenseCase():
            entries = dense.matmul_entries(case, result, peers, device, bool(anchors))
        case GroupedCase():
            entries = grouped.entries(case, result, peers, device)
        case LinearCase():
            entries = linear.entries(case, result, peers, device)
        case W4A8Case():
            entries = w4a8.entries(case, result, peers, device)
        case IndexerCase():
            entries = indexer.entries(case, result, peers, device)
        case StackCase():
            entries = stack.entries(case, result, device)
        case MoeCase():
            entries = layer.entries(case, result, device)

    # A peer that cannot be captured in a graph sits the case out too.
    timers = {name: partial(timer_for, calls, device) for name, calls in entries.items()}
    times = take_turns(admit(result, timers))
    result.octavo_us = times.pop("octavo")
    result.context_us = {name: times.pop(name) for name in context if name in times}
    drift = next(
        (now / anchors[name] for name, now in result.context_us.items() if name in anchors), 1
    )
    result.recorded_us = {peer: time * drift for peer, time in recorded.items()}
    for name, time in sorted(times.items(), key=lambda entry: entry[1]):
        result.live_us.setdefault(contenders.peer_of(name), time)
    return result


def measure_host_times(device: torch.device) -> dict[str, float]:
    """Microseconds of Python and C++ for one call, on a layer so small that the GPU keeps up."""
    x = torch.randn(16, 1024, dtype=torch.bfloat16, device=device)
    a, b = octavo.quantize(x), random_quantized(1024, 1024, (128, 128), device)
    calls: dict[str, Call] = {
        "quantize": partial(octavo.quantize, x),
        "matmul": partial(octavo.matmul, a, b),
        "linear": partial(octavo.linear, x, b),
        "torch.mm": partial(torch.mm, x, x.T),  # To show how fast this host is.
    }
    return {name: host_microseconds(call) for name, call in calls.items()}
