"""Maps a kernel with a narrow store that unrolling has not made whole words of, as in an odd row.

Two atomics for each element would be slow. So a workgroup computes a rectangle of elements into
workgroup memory, and then stores the aligned words among them. Rectangles overlap by one word, so
that only a word at either end of a row needs atomics. The two phases each lay their lanes out as
suits their memory, which also transposes.
"""

from ruda_fusion.codegen.wgsl.primitives import to_bits
from ruda_fusion.codegen.wgsl.values import IS_LIVE, Statements
from ruda_fusion.codegen.wgsl.workgroups import LANES, groups_for
from ruda_fusion.ir.dtypes import INT32
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.target import WORD_BYTES
from ruda_fusion.symbolic import Int


class StagedWriter:
    """Writes a kernel that `is_staged`. Its store runs across, along its last axis."""

    def __init__(self, kernel: Kernel) -> None:
        (self._stage,), self.loads, self._across = kernel.stages, kernel.loads, kernel.axes[-1]
        (across,) = (dim for dim in kernel.tile if self._across in dim.axes)
        self._down = [axis for dim in kernel.tile if dim is not across for axis in dim.axes]
        self._transposes, self._turns = across is not kernel.tile[-1], kernel.elements_per_thread
        self._width, self._height = across.block, LANES * self._turns // across.block
        self._itemsize = self._stage.expr.dtype.itemsize
        # The elements in a word.
        self._count = WORD_BYTES // self._itemsize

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
