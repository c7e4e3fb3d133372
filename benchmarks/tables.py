"""The two reports. Columns have fixed widths, so that each row is printed as it comes."""

from dataclasses import asdict

from benchmarks import floor
from ruda_fusion.bench import output
from ruda_fusion.bench.measure import COMPILED, EAGER, FUSED

_NAME_WIDTH = 22
_CELL_WIDTH = 9
_REASONS_SHOWN = 3


class Table:
    """`data` is what goes to JSON. It is complete after every row."""

    def __init__(self, columns):
        self.data = {"results": {}, "failures": {}}
        self._widths = [_NAME_WIDTH, *(max(_CELL_WIDTH, len(column)) for column in columns)]
        self._row("", *columns)

    def add_failure(self, name, error):
        self.data["failures"][name] = error
        print(f"{name:{_NAME_WIDTH}}  failed: {error}", flush=True)

    def _row(self, *cells):
        print(output.line(cells, self._widths), flush=True)

    def _note(self, text):
        print(f"  {text}", flush=True)

    def _note_compile_error(self, result):
        if result.compile_error:
            self._note(f"{COMPILED} failed: {result.compile_error}")


class KernelTable(Table):
    def __init__(self, settings, bandwidth):
        self._bandwidth = bandwidth
        self._contenders = [EAGER, FUSED, COMPILED] if settings.compile else [EAGER, FUSED]
        print(f"copy bandwidth {bandwidth / 1e9:.1f} GB/s; times are multiples of the floor\n")
        super().__init__(["floor ms", *self._contenders, "kernels", "eager ops", "results"])
        self.data |= {"copy_bytes_per_second": bandwidth, "geometric_means": {}}

    def add(self, name, result):
        floor_ms = floor.floor_ms(result, self._bandwidth)
        multiples = floor.multiples(result, self._bandwidth)
        results = self.data["results"]
        results[name] = {**asdict(result), "floor_ms": floor_ms, "times_floor": multiples}
        self.data["geometric_means"] = floor.geometric_means(
            {kernel: entry["times_floor"] for kernel, entry in results.items()}
        )
        counts = (str(result.stats[counter]) for counter in ("kernels", "eager_ops"))
        cells = [output.number(floor_ms), *self._cells(multiples), *counts, result.check.status]
        self._row(name, *cells)
        if result.check.status in ("differs", "unchecked"):
            self._note(result.check.detail)
        self._note_compile_error(result)

    def finish(self):
        if means := self.data["geometric_means"]:
            print("\ngeometric means")
        for group, mean in means.items():
            label = f"{group} ({mean['measured']} of {mean['of']})"
            self._row(label, "", *self._cells(mean["times_floor"]))

    def _cells(self, multiples):
        return [output.number(multiples.get(name)) for name in self._contenders]


class ModelTable(Table):
    def __init__(self):
        print()
        super().__init__(
            ["first call ms", "wall ms", "speedup", "GPU library ms", "GPU other ms", "kernels"]
        )

    def add(self, name, result):
        fused = result.stats["fused_ops"]
        total = fused + result.stats["eager_ops"]
        share = fused / total if total else None
        self.data["results"][name] = {**asdict(result), "fused_share": share}
        print(name)
        for contender, times in result.contenders.items():
            other = None if times.gpu_ms is None else times.gpu_ms - times.gpu_library_ms
            self._row(
                f"  {contender}",
                output.number(times.first_call_ms),
                output.number(times.wall_ms),
                f"{result.contenders[EAGER].wall_ms / times.wall_ms:.2f}x",
                output.number(times.gpu_library_ms),
                output.number(other),
                output.count(times.kernels),
            )
        self._note_compile_error(result)
        self._note(f"results: {result.check.status} ({result.check.detail})")
        if share is not None:
            self._note(f"fused: {share:.1%} ({fused} of {total} ops outside the libraries)")
        for entry in result.eager_reasons[:_REASONS_SHOWN]:
            self._note(output.eager_reason(entry))

    def finish(self):
        statuses = [entry["check"]["status"] for entry in self.data["results"].values()]
        matching = sum(status in ("exact", "close") for status in statuses)
        print(f"\n{matching} of {len(statuses) + len(self.data['failures'])} match eager")
