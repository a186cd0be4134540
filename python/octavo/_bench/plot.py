"""One panel a set: how near each contender comes to the physical limit, or else to Octavo."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from octavo._bench.report import by_set
from octavo._bench.result import Result

MARKERS = "Ds^voPX<>*hp"


def _mark(result: Result) -> float:
    return result.limit_us or result.octavo_us


def plot(results: Sequence[Result], device_name: str, path: Path) -> None:
    sets = by_set(results)
    peers = sorted({peer for result in results for peer in result.peers_us})
    figure = Figure(figsize=(10, 3.2 * len(sets)), layout="constrained")
    figure.suptitle(f"Speed on {device_name} (hollow: recorded in another run)")
    panels = figure.subplots(len(sets), squeeze=False)[:, 0]
    for panel, (name, members) in zip(panels, sets.items(), strict=True):
        places = range(len(members))
        shares = [_mark(result) / result.octavo_us for result in members]
        panel.bar(places, shares, color="#9ecae1", label="octavo")
        for number, peer in enumerate(peers):
            entered = [(i, result) for i, result in enumerate(members) if peer in result.peers_us]
            colour = f"C{number + 1}"
            if entered:
                panel.scatter(
                    [i for i, _ in entered],
                    [_mark(result) / result.peers_us[peer] for _, result in entered],
                    facecolors=[colour if peer in r.live_us else "none" for _, r in entered],
                    edgecolors=colour,
                    marker=MARKERS[number % len(MARKERS)],
                    label=peer,
                )
        panel.set_xticks(places, [result.case.label for result in members], rotation=35, ha="right")
        if members[0].limit_us:
            panel.set(title=name, ylabel="an H100's limit / time", ylim=(0, 1.05))
        else:
            panel.set(title=name, ylabel="Octavo's time / time")
        panel.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    with rc_context({"svg.fonttype": "none"}):  # Text as text is far smaller than as outlines.
        figure.savefig(path)
