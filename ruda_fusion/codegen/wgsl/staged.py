"""Maps a kernel with a narrow store that unrolling has not made whole words of, as in an odd row.

Two atomics for each element would be slow. So a workgroup computes a rectangle of elements into
workgroup memory, and then stores the aligned words among them. Rectangles overlap by one word, so
that only a word at either end of a row needs atomics. The two phases each lay their lanes out as
suits their memory, which also transposes.
"""

from ruda_fusion.codegen.wgsl.buffers import WORD_BYTES
from ruda_fusion.codegen.wgsl.primitives import to_bits
from ruda_fusion.codegen.wgsl.values import IS_LIVE, Statements
from ruda_fusion.codegen.wgsl.workgroups import LANES, groups_for, most_turns
from ruda_fusion.ir.dtypes import INT32
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.target import SECTOR_BYTES, Target
from ruda_fusion.passes.analysis.memory import dominant_accesses
from ruda_fusion.symbolic import Int, affine, elements, hint, power_above

# The elements across a rectangle, at the least. That of a transpose has no more.
MIN_WIDTH = 64


def pays_to_stage(kernel: Kernel, target: Target) -> bool:
    stage, *others = kernel.stages
    if others or stage.is_scatter or stage.expr.dtype.itemsize >= WORD_BYTES:
        return False
    if most_turns(kernel, target) == 1 or {*stage.axes} != {*kernel.axes}:
        return False
    return (
        affine(stage.at).get(kernel.axes[-1]) == 1 and hint(kernel.axes[-1].size) >= MIN_WIDTH / 2
    )


class StagedWriter:
    """Writes a kernel for which it `pays_to_stage`."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        (self._stage,), self.loads = kernel.stages, kernel.loads
        *down, self._across = kernel.axes
        strided = (
            access.inner
            for access in dominant_accesses(kernel.stages)
            if access.inner in down and access.strides.get(self._across, 0) >= SECTOR_BYTES
        )
        inner = next(strided, None)
        self._down, self._transposes = sorted(down, key=lambda axis: axis == inner), bool(inner)
        self._turns, self._count = most_turns(kernel, target), WORD_BYTES // self._itemsize
        area, longest = LANES * self._turns, power_above(elements([self._across]) + 2 * self._count)
        self._width = MIN_WIDTH if self._transposes else min(area, max(MIN_WIDTH, longest))
        self._height = area // self._width

    @property
    def _itemsize(self) -> int:
        return self._stage.expr.dtype.itemsize

    def write(self, code: Statements) -> Int:
        advance = self._width - self._count
        across = groups_for(self._across.size + self._count - 1, advance)
        band, strip = code.divmod("group", across)
        top = code.let(f"{band} * {self._height}")
        left = code.let(f"{strip} * {advance} - {self._count - 1}")
        code.share("staged", "u32", self._height * (self._width + 1))
        self._compute(code, top, left)
        code.add("workgroupBarrier();")
        self._store(code, top, left)
        return across * groups_for(extent(self._down), self._height)

    def _place(self, row: str, column: str) -> str:
        """Rows are padded, so that a column lies in different banks."""
        return f"staged[{row} * {self._width + 1} + {column}]"

    def _is_inside(self, code: Statements, column: str) -> str:
        return f"(u32({column}) < u32({code.index(self._across.size)}))"

    def _compute(self, code: Statements, top: str, left: str) -> None:
        run, rows = self._height if self._transposes else self._width, extent(self._down)
        (slow, fast), results = code.divmod("lane", run), {}
        for turn in range(self._turns):
            own = f"{fast} + {turn * LANES % run}", f"{slow} + {turn * LANES // run}"
            row, column = map(code.let, own if self._transposes else own[::-1])
            with code.scope({}):
                position = code.names[self._across] = code.let(f"{left} + {column}")
                is_live = (
                    f"({top} + {row} < {code.index(rows)}) & {self._is_inside(code, position)}"
                )
                code.names[IS_LIVE] = code.let(is_live)
                code.bind(self._down, code.let(f"{top} + {row}"))
                results[self._place(row, column)] = code.value(self._stage.expr)
        for place, value in results.items():
            ones = 256**self._itemsize - 1
            code.add(f"{place} = {to_bits(value, self._stage.expr.dtype)} & {ones}u;")

    def _store(self, code: Statements, top: str, left: str) -> None:
        stage, count, bits = self._stage, self._count, 8 * self._itemsize
        words, buffer = self._width // count, code.arguments.buffer(stage.value, INT32)
        with code.block(f"for (var at = lane; at < {self._height * words}; at += {LANES})"):
            row, word = code.divmod("at", words)
            is_own = f"({word} < {words - 1}) & ({top} + {row} < {code.index(extent(self._down))})"
            with code.block(f"if ({is_own})"):
                code.bind(self._down, code.let(f"{top} + {row}"))
                start = code.let(f"{code.index(stage.at - self._across.expr)} + {left}")
                first = code.let(f"{word} * {count} + ((0 - {start}) & {count - 1})")
                parts = [self._place(row, f"{first} + {at}") for at in range(count)]
                value = code.let(" | ".join(f"({p} << {bits * at}u)" for at, p in enumerate(parts)))
                insides = (self._is_inside(code, f"{left} + {first} + {at}") for at in range(count))
                ones = (
                    f"select(0u, {2**bits - 1 << bits * at}u, {own})"
                    for at, own in enumerate(insides)
                )
                mask, target = (
                    code.let(" | ".join(ones)),
                    f"&{buffer}[u32({start} + {first}) / {count}u]",
                )
                with code.block(f"if ({mask} == 0xffffffffu)"):
                    code.add(f"atomicStore({target}, {value});")
                with code.block(f"else if ({mask} != 0u)"):
                    code.add(f"atomicAnd({target}, ~{mask});")
                    code.add(f"atomicOr({target}, {value} & {mask});")
