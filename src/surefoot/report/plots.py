"""Plots, drawn by matplotlib as elements for a page."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, cycle
from typing import Any, NamedTuple
from xml.dom import minidom

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surefoot.records.runs import BASE
from surefoot.report.statistics import Share
from surefoot.report.summary import Summary

_GREY = "#808890"
_COLOURS = ("#0868ac", "#c4510a", "#09805c", "#a8438a", "#8a6d00", "#6650c4", "#b3261e", "#0b7d91")
_MARKERS = "s^DvP<X"  # hollow, so that methods with the same result all show
_STYLE = {
    "svg.fonttype": "none",  # text stays text, and takes the page's colour
    "svg.hashsalt": "surefoot",  # the same run gives the same page
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.grid": True,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    "grid.color": (_GREY, 0.25),
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


class _Point(NamedTuple):
    """Each coordinate is a value, followed by the ends of its interval if it has one."""

    method: str
    x: Sequence[float]
    y: Sequence[float]


def trade_off(summary: Summary) -> str | None:
    """Each method stands at base plus its paired change, so that its intervals are of that change."""
    if (base := summary.methods.get(BASE)) is None or base.accuracy is None:
        return None
    points = [_Point(BASE, [base.tokens], [100 * base.accuracy])]
    for name, each in summary.methods.items():
        if each.against_base and each.against_base.graded:
            accuracy, saving = _changes(summary, name)
            points.append(_Point(name, [base.tokens * (1 - share / 100) for share in saving], accuracy))
    return _plot(summary, "Accuracy against tokens", "Tokens a rollout", "Pass@1, %", points)


def tau_sweep(summary: Summary) -> list[str]:
    """The paper's Figure 5, if `paper` ran at three or more values of τ."""
    swept = sorted(
        (summary.manifest.methods[name]["tau"], name)
        for name, each in summary.methods.items()
        if (name == "paper" or (name.startswith("paper:tau=") and name.count(":") == 1))
        if each.against_base and each.against_base.graded
    )
    if len(swept) < 3:
        return []
    accuracy, saving = ([_Point(name, [tau], _changes(summary, name)[n]) for tau, name in swept] for n in (0, 1))
    return [
        _plot(summary, "Accuracy against τ", "τ", "Pass@1, %", accuracy, joined=True),
        _plot(summary, "Saving against τ", "τ", "Tokens saved, %", saving, joined=True),
    ]


def _changes(summary: Summary, method: str) -> tuple[list[float], list[float]]:
    """Its accuracy and its saving in percent, as coordinates."""
    base, pair = summary.methods[BASE], summary.methods[method].against_base
    assert pair and base.accuracy is not None
    accuracy = base.accuracy + np.array([pair.accuracy_change, *(pair.accuracy_interval or ())])
    tokens = np.array([pair.tokens_change, *(pair.tokens_interval or ())])
    return list(100 * accuracy.clip(0, 1)), list(-100 * tokens)


@contextmanager
def _drawing(width: float, height: float, **settings: Any) -> Iterator[tuple[Axes, io.BytesIO]]:
    """What is drawn on the axes is in the file afterwards."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw it
        figure, file = Figure((width, height)), io.BytesIO()
        yield figure.add_subplot(**settings), file
        figure.savefig(file, format="svg", transparent=True, bbox_inches="tight")


def bars(figure: str, heading: str, rows: Mapping[str, Mapping[str, Share]]) -> str:
    """A bar for each row, with its shares stacked. One that stands alone has its interval."""
    heading, hints = _printable(heading), dict[str, str]()
    with _drawing(5.5, 0.5 + 0.4 * len(rows), title=heading[:56], xlim=(0, 1), axisbelow=True) as (axes, file):
        for row, shares in enumerate(rows.values()):
            left = 0.0
            for (name, share), colour in zip(shares.items(), cycle(_COLOURS)):
                hints[gid := f"bar-{len(hints)}"] = f"{name}: {share.spell()}"
                axes.barh(-row, share.value or 0, left=left, color=colour, gid=gid, label=name * (not row))
                left += share.value or 0
                if share.interval and len(shares) == 1:
                    axes.plot(share.interval, (-row, -row), "|-", color=_GREY)
        axes.set_yticks(range(0, -len(rows), -1), list(map(_printable, rows)))
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _inline(file.getvalue(), f"{figure}: {heading}", hints)


def by_load(panels: Mapping[str, Mapping[str, Mapping[int, float]]]) -> bytes:
    """A file of its own. Each of up to four panels has a line for each arm, through its value at each load."""
    with matplotlib.style.context(["default", _STYLE]):
        figure, file = Figure((9, 6.5), layout="constrained"), io.BytesIO()
        for number, (title, arms) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(2, 2, number, title=title, xlabel="Clients", xscale="log")
            for (arm, line), colour, marker in zip(arms.items(), (_GREY, *_COLOURS), "o" + _MARKERS, strict=False):
                axes.plot(list(line), list(line.values()), f"{marker}-", color=colour, fillstyle="none", label=arm)
            loads = sorted({load for line in arms.values() for load in line})
            axes.set_xticks(loads, list(map(str, loads)))
            axes.minorticks_off()
            axes.set_ylim(0, 1.1 * max((value for line in arms.values() for value in line.values()), default=0) or 1)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_COLOURS))
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _plot(summary: Summary, title: str, x_label: str, y_label: str, points: list[_Point], joined: bool = False) -> str:
    with _drawing(*((4.6, 2.8) if joined else (8, 4.6)), xlabel=x_label, ylabel=y_label) as (axes, file):
        varied = chain([(_GREY, "o")], zip(cycle(_COLOURS), cycle(_MARKERS)))
        looks = cycle([(_COLOURS[0], "o")]) if joined else varied
        handles = []
        for number, (point, (colour, marker)) in enumerate(zip(points, looks, strict=False)):
            (x, *across), (y, *upright) = point.x, point.y
            axes.plot(across, [y] * len(across), "|-", [x] * len(upright), upright, "_-", color=colour, alpha=0.35)
            handles += axes.plot(x, y, marker, color=colour, fillstyle="none", ms=9, mew=2, gid=f"point-{number}")
        if joined:
            axes.plot([each.x[0] for each in points], [each.y[0] for each in points], color=_COLOURS[0])
        else:
            axes.legend(handles, [_printable(each.method) for each in points], loc="upper left", bbox_to_anchor=(1, 1))
    return _inline(file.getvalue(), title, {f"point-{n}": _hint(summary, each.method) for n, each in enumerate(points)})


def _hint(summary: Summary, method: str) -> str:
    each = summary.methods[method]
    return f"{_printable(method)}: {Share(each.accuracy, None).spell()} right, {each.tokens:,.0f} tokens, n = {each.n}"


def _printable(name: str) -> str:
    """XML can't hold a control character."""
    return "".join(each if each.isprintable() else " " for each in name)


def _inline(svg: bytes, title: str, hints: dict[str, str]) -> str:
    """With a name for screen readers, hints by id, and styles as attributes, which the page's policy allows."""
    document = minidom.parseString(svg)
    (root,) = document.getElementsByTagName("svg")
    root.setAttribute("role", "img")
    root.setAttribute("aria-label", title)
    for element in root.getElementsByTagName("*"):
        if element.tagName in ("metadata", "style") and element.parentNode:
            element.parentNode.removeChild(element)
        if element.hasAttribute("style"):
            for name, value in re.findall(r"([\w-]+): ([^;]+)", element.getAttribute("style")):
                element.setAttribute(name, value)
            element.removeAttribute("style")
        if hint := hints.get(element.getAttribute("id")):
            element.appendChild(document.createElement("title")).appendChild(document.createTextNode(hint))
    return root.toxml()
