"""The reports. Columns have fixed widths, so that each row is printed as it comes."""

import statistics
from dataclasses import asdict

from benchmarks import floor
from benchmarks.models import SMALL
from benchmarks.wide import GROUP_OF, GROUPS
from ruda_fusion.cli.bench import output
from ruda_fusion.cli.bench.measure import CAPTURED, EAGER, FUSED

_NAME_WIDTH = 24
_CELL_WIDTH = 9
_REASONS_SHOWN = 3
_SLOWER = 1.1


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

    def _note_peer_failures(self, result):
        for text in output.peer_failures(result):
            self._note(text)


class KernelTable(Table):
    groups = floor.KERNEL_GROUPS
    compared = ("all",)

    def __init__(self, settings, throughput):
        self._throughput = throughput
        self._peers = settings.peers
        self._contenders = [EAGER, FUSED, *[CAPTURED] * settings.capture, *settings.peers]
        bandwidth = throughput.bandwidth
        print(f"copy bandwidth {bandwidth / 1e9:.1f} GB/s; times are multiples of the floor\n")
        super().__init__(["floor ms", *self._contenders, "kernels", "eager ops", "results"])
        self.data |= {"copy_bytes_per_second": bandwidth, "throughput": asdict(throughput)}
        self._summarize()

    def add(self, name, result):
        floor_ms = 1e3 * self._floor_seconds(result.bytes_moved)
        multiples = floor.multiples(result, floor_ms)
        entry = {**asdict(result), "floor_ms": floor_ms, "times_floor": multiples}
        self.data["results"][name] = entry
        self._summarize()
        counts = (str(result.stats[counter]) for counter in ("kernels", "eager_ops"))
        cells = [output.number(floor_ms), *self._cells(multiples), *counts, result.check.status]
        self._row(name, *cells)
        if result.check.status in ("differs", "unchecked"):
            self._note(result.check.detail)
        self._note_peer_failures(result)

    def finish(self):
        if means := self.data["geometric_means"]:
            print("\ngeometric means")
        for group, mean in means.items():
            label = f"{group} ({mean['measured']} of {mean['of']})"
            self._row(label, "", *self._cells(mean["times_floor"]))
        for peer, groups in self.data["fused_over"].items():
            if groups:
                print(f"\nfused time over {peer}'s")
            for group, ratio in groups.items():
                self._note(
                    f"{group} ({ratio['measured']}): {ratio['geometric_mean']:.2f} in the mean, "
                    f"{ratio['worst']:.2f} at worst ({ratio['worst_name']})"
                )
            if first_calls := floor.ratios(peer, self._first_calls()):
                name, ratio = next(iter(first_calls.items()))
                self._note(f"first call: {ratio:.2f} at worst ({name})")

    def _first_calls(self):
        return {
            name: {who: times["first_call_ms"] for who, times in entry["contenders"].items()}
            for name, entry in self.data["results"].items()
        }

    def _floor_seconds(self, moved):
        return moved / self._throughput.bandwidth

    def _multiples(self):
        return {name: entry["times_floor"] for name, entry in self.data["results"].items()}

    def _summarize(self):
        multiples = self._multiples()
        compared = {group: self.groups[group] for group in self.compared}
        self.data["geometric_means"] = floor.geometric_means(multiples, self.groups)
        self.data["fused_over"] = {
            peer: floor.fused_over(peer, multiples, compared) for peer in self._peers
        }

    def _cells(self, multiples):
        return [output.number(multiples.get(name)) for name in self._contenders]


class WideTable(KernelTable):
    groups = GROUPS
    compared = ("chains", "sweeps", "all")

    def add(self, name, result):
        super().add(name, result)
        self.data["results"][name]["group"] = GROUP_OF[name]

    def finish(self):
        super().finish()
        slower = self.data["slower_than_eager"]
        print(f"\nmore than {_SLOWER - 1:.0%} slower than eager: {len(slower) or 'none'}")
        for name, ratio in slower.items():
            self._note(f"{name}: {ratio:.2f} times eager's time")
        results = self.data["results"]
        differing = [name for name in results if results[name]["check"]["status"] == "differs"]
        for what, names in {
            "differ from eager": differing,
            "failed": self.data["failures"],
        }.items():
            if names:
                print(f"{what}: {', '.join(names)}")

    def _floor_seconds(self, moved):
        return self._throughput.seconds_to_move(moved)

    def _summarize(self):
        super()._summarize()
        ratios = floor.ratios(EAGER, self._multiples())
        self.data["slower_than_eager"] = {
            n: ratio for n, ratio in ratios.items() if ratio > _SLOWER
        }


class ModelTable(Table):
    def __init__(self):
        print()
        super().__init__(
            [
                "first call ms",
                "ready ms",
                "wall ms",
                "speedup",
                "GPU library ms",
                "GPU other ms",
                "kernels",
                "peak MB",
            ]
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
                output.number(times.ready_ms),
                output.number(times.wall_ms),
                output.speedup(result, contender),
                output.number(times.gpu_library_ms),
                output.number(other),
                output.count(times.kernels),
                output.number(times.peak_bytes and times.peak_bytes / 1e6),
            )
        self._note_peer_failures(result)
        self._note(f"results: {result.check.status} ({result.check.detail})")
        if share is not None:
            self._note(f"fused: {share:.1%} ({fused} of {total} ops outside the libraries)")
        for entry in result.eager_reasons[:_REASONS_SHOWN]:
            self._note(output.eager_reason(entry))

    def finish(self):
        statuses = [entry["check"]["status"] for entry in self.data["results"].values()]
        matching = sum(status in ("exact", "close") for status in statuses)
        print(f"\n{matching} of {len(statuses) + len(self.data['failures'])} match eager")
        means = self.data["captured_speedups"] = self._captured_speedups()
        for group, speedups in means.items():
            over = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in speedups.items())
            print(f"captured, geometric mean over {group}: {over}")

    def _captured_speedups(self):
        """Where a peer is slower than eager, eager's time counts for it."""
        walls = {
            name: {who: times["wall_ms"] for who, times in entry["contenders"].items()}
            for name, entry in self.data["results"].items()
            if CAPTURED in entry["contenders"]
        }
        groups = {}
        for name, wall in walls.items():
            groups.setdefault("small" if name in SMALL else "large", []).append(wall)
        return {
            f"{len(members)} {size} models": {
                peer: statistics.geometric_mean(
                    min(wall.get(peer, wall[EAGER]), wall[EAGER]) / wall[CAPTURED]
                    for wall in members
                )
                for peer in dict.fromkeys(
                    who for wall in members for who in wall if who != CAPTURED
                )
            }
            for size, members in groups.items()
        }
