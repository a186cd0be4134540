"""One panel a set: how near each contender comes to the physical limit, or else to Octavo."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from octavo._bench.report import by_set
from octavo._bench.result import Result

PEER_MARKERS = {
    "deepgemm": "D",
    "cublaslt": "s",
    "flaggems": "^",
    "sglang": "v",
    "torch_bf16": "o",
    "qserve": "P",
    "cutlass": "X",
    "torch_fp32": "<",
    "torch_eager": ">",
}


def _mark(result: Result) -> float:
    return result.limit_us or result.octavo_us


def plot(results: Sequence[Result], device_name: str, path: Path) -> None:
    sets = by_set(results)
    figure = Figure(figsize=(10, 3.2 * len(sets)), layout="constrained")
    figure.suptitle(f"Speed on {device_name} (hollow: recorded in another run)")
    panels = figure.subplots(len(sets), squeeze=False)[:, 0]
    for panel, (name, members) in zip(panels, sets.items(), strict=True):
        places = range(len(members))
        shares = [_mark(result) / result.octavo_us for result in members]
        panel.bar(places, shares, color="#9ecae1", label="octavo")
        for number, (peer, marker) in enumerate(PEER_MARKERS.items(), start=1):
            entered = [(i, result) for i, result in enumerate(members) if peer in result.peers_us]
            if entered:
                panel.scatter(
                    [i for i, _ in entered],
                    [_mark(result) / result.peers_us[peer] for _, result in entered],
                    facecolors=[f"C{number}" if peer in r.live_us else "none" for _, r in entered],
                    edgecolors=f"C{number}",
                    marker=marker,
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
