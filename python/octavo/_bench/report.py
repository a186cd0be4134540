"""Results as tables and as JSON."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table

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


def case_record(result: Result) -> dict[str, object]:
    return {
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


def as_record(results: Sequence[Result]) -> dict[str, object]:
    return {
        "sets": {name: summary(members) for name, members in by_set(results).items()},
        "cases": [case_record(result) for result in results],
    }


def one_line(result: Result) -> str:
    line = f"{result.case.label}: {result.octavo_us:.2f} µs"
    if result.best_peer:
        peer, time, speedup = _peer(result)
        line += f", {peer} {time}, speed-up {speedup}"
    return line


def show(results: Sequence[Result], host_times: Mapping[str, float], console: Console) -> None:
    sets = by_set(results)
    for name, members in sets.items():
        console.print(_cases_table(name, members))
        console.print()
    console.print(_sets_table(sets))
    console.print()
    if any(result.best_peer not in (None, *result.live_us) for result in results):
        console.print("* recorded in another run")
    for name in sorted({name for result in results for name in result.failures}):
        reasons = [result.failures[name] for result in results if name in result.failures]
        console.print(f"{name} sat out {len(reasons)} cases, first with {reasons[0]}")
    if host_times:
        times = ", ".join(f"{name} {time:.1f}" for name, time in host_times.items())
        console.print(f"Host µs a call: {times}")


def _table(title: str, columns: Sequence[str]) -> Table:
    return Table(title, *(Column(column, justify="right") for column in columns), box=None)


def _cases_table(name: str, members: Sequence[Result]) -> Table:
    contexts = sorted({context for result in members for context in result.context_us})
    columns = ["Octavo µs", "over H100 limit", "best peer", "peer µs", "speed-up"]
    table = _table(name, columns + [f"{context} µs" for context in contexts])
    for result in members:
        table.add_row(
            result.case.label,
            _figure(result.octavo_us),
            _figure(result.limit_us and result.octavo_us / result.limit_us),
            *_peer(result),
            *(_figure(result.context_us.get(context)) for context in contexts),
        )
    return table


def _sets_table(sets: Mapping[str, Sequence[Result]]) -> Table:
    table = _table("set", ["cases", "over H100 limit", "mean speed-up", "worst"])
    for name, members in sets.items():
        figures = map(summary(members).get, ("over_limit", "speedup", "worst"))
        table.add_row(name, str(len(members)), *map(_figure, figures))
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _peer(result: Result) -> tuple[str, str, str]:
    peer = result.best_peer
    if peer is None:
        return "-", "-", "-"
    mark = "" if peer in result.live_us else "*"
    return peer + mark, f"{result.peers_us[peer]:.2f}", f"{result.speedup:.2f}"
