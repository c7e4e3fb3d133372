"""Measurements as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import ruda_fusion
from ruda_fusion.cli.bench.measure import EAGER, Measurement, Settings
from ruda_fusion.cli.usage import UsageError
from ruda_fusion.context import engine
from ruda_fusion.devices import device_for
from ruda_fusion.engine.build import EngineUnavailable
from ruda_fusion.modes.autotune.throughput import Throughput

# This goes up when a key of the JSON is removed or changes its meaning.
FORMAT_VERSION = 1
_REASONS_SHOWN = 5


def require_engine() -> None:
    """Wait for the engine, or stop. Timings or dumps of plain PyTorch would only mislead."""
    try:
        engine.require(retry=True)
    except EngineUnavailable as problem:
        raise UsageError(f"ruda_fusion runs plain PyTorch, because {problem}") from None


def hardware(device: str) -> str:
    return device_for(torch.device(device)).name


def header(device: str, settings: Settings) -> dict[str, Any]:
    """What a reader needs in order to repeat a measurement. It waits for the engine."""
    require_engine()
    return {
        "format_version": FORMAT_VERSION,
        "ruda_fusion": ruda_fusion.__version__,
        "torch": str(torch.__version__),
        "recorder": "native",
        "device": device,
        "hardware": hardware(device),
        "settings": asdict(settings),
    }


def describe(head: dict[str, Any]) -> str:
    settings = head["settings"]
    return (
        f"{head['device']} ({head['hardware']}), torch {head['torch']}, "
        f"backend {settings['backend'] or 'auto'}, numerics {settings['numerics']}"
        f"{', autotuned' if settings['autotune'] else ''}"
    )


def number(value: float | None) -> str:
    """A figure with at least three significant digits down to 0.1, and never an exponent."""
    if value is None:
        return "-"
    return f"{value:.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def count(value: float | None) -> str:
    return "-" if value is None else f"{value:g}"


def megabytes(size: int | None) -> str:
    return number(None if size is None else size / 1e6)


def line(cells: Sequence[str], widths: Sequence[int]) -> str:
    """A row of a table: the first cell to the left, the others to the right."""
    rest = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=False))
    return "  ".join((cells[0].ljust(widths[0]), *rest)).rstrip()


def eager_reason(entry: dict[str, Any]) -> str:
    return f"in PyTorch: {entry['count']} x {entry['op']} ({entry['reason']})"


def speedup(result: Measurement, contender: str) -> str:
    eager, own = (result.contenders[name].wall_ms for name in (EAGER, contender))
    return f"{eager / own:.2f}x" if eager and own else "-"


def peer_failures(result: Measurement) -> list[str]:
    return [f"{name} failed: {error}" for name, error in result.peer_errors.items()]


def table(result: Measurement) -> str:
    rows = [["", "first call ms", "wall ms", "speedup", "GPU ms", "kernels", "peak MB"]]
    for name, times in result.contenders.items():
        cells = [number(times.first_call_ms), number(times.wall_ms), speedup(result, name)]
        cells += [number(times.gpu_ms), count(times.kernels), megabytes(times.peak_bytes)]
        rows.append([name, *cells])
    lines = [*_aligned(rows), ""]
    lines.append(f"results: {result.check.status} ({result.check.detail})")
    lines.append("fused: " + ", ".join(f"{name} {n}" for name, n in result.stats.items()))
    lines += [f"  {eager_reason(entry)}" for entry in result.eager_reasons[:_REASONS_SHOWN]]
    return "\n".join(lines + peer_failures(result))


def throughput_table(figures: Throughput) -> str:
    copies = [["copy, MB moved", "microseconds", "GB/s"]]
    for moved, seconds in figures.copies:
        copies.append([megabytes(moved), number(1e6 * seconds), number(moved / seconds / 1e9)])
    others = [
        ["fp32 matmul, GFLOP/s", number(figures.fp32_flops / 1e9)],
        ["bf16 matmul, GFLOP/s", number(figures.bf16_flops / 1e9)],
        ["shortest kernel, microseconds", number(1e6 * figures.kernel_seconds)],
        ["launch on the host, microseconds", number(1e6 * figures.launch_seconds)],
    ]
    return "\n".join([*_aligned(copies), "", *_aligned(others)])


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [line(row, widths) for row in rows]
