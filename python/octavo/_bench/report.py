"""Results as tables and as JSON."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from octavo._bench.result import Result


def by_set(results: Sequence[Result]) -> dict[str, list[Result]]:
    sets: dict[str, list[Result]] = {}
    for result in results:
        sets.setdefault(result.case.set, []).append(result)
    return sets


def summary(results: Sequence[Result]) -> dict[str, float]:
    """Geometric means. A speed-up is the best peer's time over Octavo's."""
    figures = {}
    if over_limit := [each.octavo_us / each.limit_us for each in results if each.limit_us]:
        figures["over_limit"] = statistics.geometric_mean(over_limit)
    if speedups := [result.speedup for result in results if result.speedup]:
        figures |= {"speedup": statistics.geometric_mean(speedups), "worst": min(speedups)}
    return figures


def as_record(results: Sequence[Result]) -> dict[str, object]:
    return {
        "sets": {name: summary(members) for name, members in by_set(results).items()},
        "cases": [
            {
                **{key: each for key, each in asdict(result.case).items() if key != "recorded_us"},
                "plan": result.plan,
                "limit_us": result.limit_us,
                "octavo_us": result.octavo_us,
                "live_us": result.live_us,
                "recorded_us": result.recorded_us,
                "context_us": result.context_us,
                "speedup": result.speedup,
                "failures": result.failures,
            }
            for result in results
        ],
    }


def show(results: Sequence[Result], host_times: Mapping[str, float], console: Console) -> None:
    for name, members in by_set(results).items():
        table = Table(name, box=None)
        columns = ["Octavo µs", "over H100 limit", "best peer", "peer µs", "speed-up"]
        for column in columns + [f"{context} µs" for context in members[0].context_us]:
            table.add_column(column, justify="right")
        for result in members:
            table.add_row(
                result.case.label,
                f"{result.octavo_us:.2f}",
                f"{result.octavo_us / result.limit_us:.2f}" if result.limit_us else "-",
                *_peer(result),
                *(f"{time:.2f}" for time in result.context_us.values()),
            )
        console.print(table)
        figures = summary(members)
        if "speedup" in figures:
            console.print(f" speed-up: mean {figures['speedup']:.2f}, worst {figures['worst']:.2f}")
        console.print()

    if any(result.best_peer not in (None, *result.live_us) for result in results):
        console.print("* recorded in another run")
    for name in sorted({name for result in results for name in result.failures}):
        reasons = [result.failures[name] for result in results if name in result.failures]
        console.print(f"{name} sat out {len(reasons)} cases, first with {reasons[0]}")
    if host_times:
        times = ", ".join(f"{name} {time:.1f}" for name, time in host_times.items())
        console.print(f"Host µs a call: {times}")


def _peer(result: Result) -> tuple[str, str, str]:
    peer = result.best_peer
    if peer is None:
        return "-", "-", "-"
    mark = "" if peer in result.live_us else "*"
    return peer + mark, f"{result.peers_us[peer]:.2f}", f"{result.speedup:.2f}"
