"""One chart of a run: ours, the peers and the floor of each case."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Result

_PASSES = {"fwd": "Forward", "fwd+bwd": "With backward", "step": "Training step"}
_MARKS: dict[str, dict[str, Any]] = {
    "floor": {"marker": "|", "color": "black"},
    "jaxops": {"marker": "o", "color": "#0072b2", "zorder": 3},
    "fastest peer": {"marker": "D", "color": "#d55e00", "s": 22},
    "other peers": {"marker": ".", "color": "#999999"},
}


def _times(row: Result) -> list[list[float]]:
    """For each of the marks."""
    rivals = sorted(row.rivals)
    return [[row.floor] if row.floor else [], [row.ours["wall_ms"]], rivals[:1], rivals[1:]]


def draw(rows: list[Result], title: str, file: Path) -> None:
    names = list(dict.fromkeys(f"{row.case}, {row.dtype}" for row in rows))
    figure = Figure((11, 1.6 + 0.22 * len(names)), layout="constrained")
    figure.suptitle(title)
    passes = [pass_ for pass_ in _PASSES if any(row.pass_ == pass_ for row in rows)]
    widths = [1 if pass_ == "step" else 4 for pass_ in passes]
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, pass_ in zip(panels, passes, strict=True):
        own = {names.index(f"{r.case}, {r.dtype}"): _times(r) for r in rows if r.pass_ == pass_}
        for i, (label, style) in enumerate(_MARKS.items()):
            points = [(ms, line) for line, times in own.items() for ms in times[i]]
            axes.scatter([x for x, _ in points], [y for _, y in points], label=label, **style)
        axes.set(title=_PASSES[pass_], xlabel="ms", xscale="log", ylim=(len(names), -1))
        axes.set(yticks=range(len(names)), yticklabels=names, axisbelow=True)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(color="#e5e5e5")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_MARKS))
    # So that the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxops"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
