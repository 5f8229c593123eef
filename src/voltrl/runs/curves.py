"""Learning curves, as a figure for a paper."""

import textwrap
from collections.abc import Sequence
from io import BytesIO

from voltrl.runs.comparing import Group, chances
from voltrl.runs.metric_reading import AXES
from voltrl.utils.errors import missing_extra
from voltrl.utils.imports import untagged
from voltrl.utils.printing import printable

try:
    from matplotlib import rc_context, rcParams
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties, findfont, get_font
    from matplotlib.ticker import EngFormatter, MaxNLocator
except ModuleNotFoundError as error:
    raise missing_extra("Plotting", "plots") from error

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GREY = "#777777"
_DASHES = ("-", "--", ":")
MOST_CURVES = 12
_DPI, _MOST_PIXELS_HIGH = 200, 12_000
_STYLE = {
    "font.size": 9,
    "legend.title_fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    # Labels are users' text, in which a dollar or a backslash is only that.
    "text.parse_math": False,
    "text.usetex": False,
    # TrueType, since many publishers refuse Type 3.
    "pdf.fonttype": 42,
}
_NAMES = {
    "eval/score": "Evaluation score",
    "eval/return": "Evaluation return",
    "train/return": "Training return",
}


def draw(groups: Sequence[Group], metric: str, log_steps: bool = False) -> dict[str, bytes]:
    """The figure's files by suffix. Each environment has a row, of up to `MOST_CURVES` groups."""
    groups = [group for group in groups if group.runs]
    environments = list(dict.fromkeys(group.environment for group in groups))
    rows = [[g for g in groups if g.environment == name][:MOST_CURVES] for name in environments]
    figure = figure_of([(metric, row) for row in rows])
    for steps in figure.axes[::2] if log_steps else ():
        steps.set_xscale("log")
        steps.autoscale(axis="x")
        # The scale's own labels are mathematical text, which is not parsed here.
        steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        steps.xaxis.set_minor_formatter("")
    files = {suffix: BytesIO() for suffix in ("pdf", "png")}
    dpi = min(_DPI, _MOST_PIXELS_HIGH / figure.get_figheight())
    with rc_context(_STYLE):  # type: ignore[arg-type]
        for suffix, file in files.items():
            figure.savefig(file, format=suffix, dpi=dpi)
    return {suffix: file.getvalue() for suffix, file in files.items()}


def figure_of(rows: Sequence[tuple[str, Sequence[Group]]]) -> Figure:
    """Each row has one metric of some groups, against steps and against time."""
    heights = [2.6 + 0.17 * _lines_of_legend(groups) for _, groups in rows]
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((6.75, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
        for part, (metric, groups) in zip(parts, rows, strict=True):
            _draw_row(part, groups, _NAMES.get(metric, metric))
    return figure


def panel(groups: Sequence[Group], metric: str, axis: str) -> bytes:
    """One of a row's two panels as SVG, narrow enough for a phone, and without a legend."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((3.7, 2.6), layout="constrained")
        _draw_panel(own := figure.subplots(), groups, axis)
        own.set(ylabel=_drawable(_NAMES.get(metric, metric)))
        figure.savefig(file := BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def style_of(number: int) -> tuple[str, str]:
    """The colour and the dashes of a row's curve."""
    dashes, colour = divmod(number, len(_COLOURS))
    return _COLOURS[colour], _DASHES[dashes]


def _drawable(text: str) -> str:
    """The text with an escape code for each character that the fonts lack."""
    fonts = [get_font(findfont(FontProperties(family=[each]))) for each in rcParams["font.family"]]
    return "".join(
        each if any(font.get_char_index(ord(each)) for font in fonts) else ascii(each)[1:-1]
        for each in printable(text)
    )


def _draw_panel(axes: Axes, groups: Sequence[Group], axis: str) -> None:
    longest = max(group.final("wall_seconds").max() for group in groups)
    unit, size = ("minutes", 60) if longest > 300 else ("seconds", 1)
    unit, size = ("hours", 3600) if longest > 3 * 3600 else (unit, size)
    is_time = axis == "wall_seconds"
    for number, group in enumerate(groups):
        (colour, dashes), (x, middle, low, high) = style_of(number), group.curve(axis)
        x = x / size if is_time else x
        axes.plot(x, middle, ls=dashes, lw=1.4, color=colour, marker="o" if len(x) == 1 else None)
        axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        if len(x) == 1:
            axes.vlines(x, low, high, colour, alpha=0.4, lw=3)
    for chance, _ in chances(groups):
        axes.axhline(chance, color=_GREY, ls=":", lw=1.2)
        place = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
        axes.annotate("random", (0, chance), (3, 2), color=_GREY, size=8, **place)  # type: ignore[arg-type]
    axes.set(xlabel=f"Wall time ({unit})" if is_time else "Environment steps")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if not is_time:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_row(figure: Figure, groups: Sequence[Group], name: str) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for each, axis in zip(panels, AXES, strict=True):
        _draw_panel(each, groups, axis)
    panels[0].set(ylabel=_drawable(name))
    panels[0].set_title(
        _drawable(untagged(groups[0].environment)).removeprefix("__main__:"),
        loc="left",
        fontweight="bold",
    )
    labels = [_label(group) for group in groups]
    options = {"ncols": _columns(groups), "frameon": False, "title": _other_differences(groups)}
    # The labels are set afterwards, since Matplotlib may hide one that starts with an underscore.
    blank = [" "] * len(labels)
    legend = figure.legend(
        panels[0].lines[: len(groups)], blank, loc="outside lower center", **options
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _label(group: Group) -> str:
    failed = sum(run.status == "failed" for run in group.runs)
    flaws = {"failed": failed, "more with no result": len(group.no_result)}
    counts = [f"n={len(group.runs)}", *(f"{count} {x}" for x, count in flaws.items() if count)]
    return f"{_lines(group.label, 85)} ({', '.join(counts)})"


def _other_differences(groups: Sequence[Group]) -> str:
    keys = groups[0].unlabelled
    return _lines(f"The groups also differ in {', '.join(keys)}", 110) if keys else ""


def _lines(text: str, width: int) -> str:
    return textwrap.fill(_drawable(text), width, max_lines=3, placeholder=" ... (see table.csv)")


def _lines_of_legend(groups: Sequence[Group]) -> int:
    lines = sum(len(_label(group).splitlines()) for group in groups)
    return -(-lines // _columns(groups)) + len(_other_differences(groups).splitlines())


def _columns(groups: Sequence[Group]) -> int:
    return max(1, min(3, 95 // (8 + max(len(_label(group)) for group in groups))))
