"""The share of the floor that each contender reaches, as a picture.

`python -m benchmarks.plot FILE.json FILE.svg` draws a saved run.
"""

import argparse
import importlib.util
import itertools
import json
import math
from pathlib import Path

_SUFFIXES = (".svg", ".png")
_ROWS_PER_PANEL = 40
_INCHES_PER_ROW = 0.19
# A larger share is drawn at this edge, or one tiny case would squeeze all the others.
_MAX_PERCENT = 120
_STYLES = {
    "eager": {"marker": "|", "color": "#777777"},
    "torch.compile": {"marker": "s", "color": "#e69f00", "markerfacecolor": "none"},
    "max-autotune": {"marker": "D", "color": "#cc79a7", "markerfacecolor": "none"},
    "fused": {"marker": "o", "color": "#0072b2"},
}


def why_not(path):
    if path.suffix not in _SUFFIXES:
        return f"cannot draw {path}; use one of: {', '.join(_SUFFIXES)}"
    if not path.parent.is_dir():
        return f"cannot write {path}: there is no folder {path.parent}"
    if not importlib.util.find_spec("matplotlib"):
        return "a plot needs matplotlib: pip install 'ruda-fusion[plot]'"
    return None


def draw(report, path):
    from matplotlib.figure import Figure

    rows = _rows(report["results"])
    count = math.ceil(len(rows) / _ROWS_PER_PANEL)
    height = math.ceil(len(rows) / count)
    figure = Figure((max(7, 5 * count), 1.5 + _INCHES_PER_ROW * height), layout="constrained")
    legend = {}
    for index, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        legend |= _panel(axes, rows[index * height : (index + 1) * height])
        axes.set(xlim=(0, _MAX_PERCENT), ylim=(height - 0.5, -0.5))
        axes.set_xlabel(f"share of the floor, % (cut off at {_MAX_PERCENT})")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{report['hardware']}, torch {report['torch']}: 100% is the speed of a copy")
    figure.savefig(path, dpi=130)


def _rows(results):
    """A label and the contenders' shares. A group's heading has none."""
    rows = []
    for group, members in itertools.groupby(results.items(), lambda item: item[1].get("group")):
        if group:
            rows.append((group, {}))
        for name, entry in members:
            multiples = entry["times_floor"].items()
            rows.append((name, {who: min(100 / times, _MAX_PERCENT) for who, times in multiples}))
    return rows


def _panel(axes, rows):
    """Returns the mark of each contender that it drew."""
    marks = {}
    for name, style in _STYLES.items():
        if points := [(row[name], y) for y, (_, row) in enumerate(rows) if name in row]:
            x, y = zip(*points, strict=True)
            [marks[name]] = axes.plot(x, y, linestyle="", markersize=5, clip_on=False, **style)
    axes.axvline(100, color="black", linewidth=0.8, zorder=1)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=8)
    for label, (_, shares) in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("normal" if shares else "bold")
    axes.tick_params(axis="y", length=0)
    axes.grid(color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)
    return marks


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.plot", description="Draw a saved run of kernels or wide."
    )
    parser.add_argument("report", type=Path, help="what --json wrote")
    parser.add_argument("picture", type=Path, help=" or ".join(_SUFFIXES))
    options = parser.parse_args(argv)
    if why := why_not(options.picture):
        parser.error(why)
    try:
        report = json.loads(options.report.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.report}: {error}")
    if not (isinstance(report, dict) and report.get("geometric_means")):
        parser.error(f"{options.report} has no results of kernels or wide")
    draw(report, options.picture)


if __name__ == "__main__":
    main()
