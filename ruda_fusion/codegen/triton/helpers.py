"""The source of the helper functions that Triton kernels call.

A helper's text is pasted into each kernel that uses it, so changing the text changes the kernel's
cache key. `NVIDIA` holds the forms for Ampere and later, many of them inline PTX. `PORTABLE` holds
a form of each in plain Triton, for Turing, for AMD's GPUs and for Triton's interpreter.

The `quick_` helpers are approximate. The others give the same bits as the plain operation with
cheaper instructions: they convert 16-bit floats and unpack narrow integers two at a time, and
divide with one range check for four elements. The passes decide where a substitution is exact, as
they do for 16-bit sums and products, bf16 `tanh` and casts of narrow integers to floats. Tests
check the substitutions on every input that can matter.
"""

import re

_PTX_HALF_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def _fma_pair(name: str) -> str:
    """Return the portable FMA of two 16-bit floats that are packed in an int32."""

    def half(shift: int) -> str:
        a, b, c = (f"({x} >> {shift}).to(tl.int16).to(tl.{name}, bitcast=True)" for x in "abc")
        total = f"{a}.to(tl.float32) * {b}.to(tl.float32) + {c}.to(tl.float32)"
        return f"({total}).to(tl.{name}).to(tl.uint16, bitcast=True).to(tl.int32) << {shift}"

    return f"def fma_{name}_pair(a, b, c):\n    return {half(0)} | {half(16)}"


PORTABLE = {
    "add": "def add(a, b):\n    return a + b",
    "multiply": "def multiply(a, b):\n    return a * b",
    "maximum": "def maximum(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "def minimum(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "logaddexp": """def logaddexp(a, b):
    gap = tl.where(a == b, 0.0, tl.abs(a - b))
    return tl.where(a > b, a, b) + libdevice.log1p(libdevice.exp(0.0 - gap))""",
    "quick_div": "def quick_div(a, b):\n    return a / b",
    "quick_exp": "def quick_exp(x):\n    return tl.exp(x)",
    "quick_log": "def quick_log(x):\n    return tl.log(x)",
    "quick_tanh": "def quick_tanh(x):\n    return libdevice.tanh(x)",
    "quick_sin": "def quick_sin(x):\n    return tl.sin(x)",
    "quick_cos": "def quick_cos(x):\n    return tl.cos(x)",
    "philox": """def philox(low, high, a, b, c, word):
    low, high, a, b = low.to(tl.uint32), high.to(tl.uint32), a.to(tl.uint32), b.to(tl.uint32)
    c, d = c.to(tl.uint32), tl.full([], 0, tl.uint32)
    first, second = tl.full([], 0xD2511F53, tl.uint64), tl.full([], 0xCD9E8D57, tl.uint64)
    for _ in tl.static_range(10):
        left, right = c.to(tl.uint64) * second, a.to(tl.uint64) * first
        a, c = (left >> 32).to(tl.uint32) ^ b ^ low, (right >> 32).to(tl.uint32) ^ d ^ high
        b, d = left.to(tl.uint32), right.to(tl.uint32)
        low += tl.full([], 0x9E3779B9, tl.uint32)
        high += tl.full([], 0xBB67AE85, tl.uint32)
    is_even = (word & 1) == 0
    return tl.where(word < 2, tl.where(is_even, a, b), tl.where(is_even, c, d)).to(tl.int32)""",
    "to_bfloat16": "def to_bfloat16(x):\n    return x.to(tl.bfloat16)",
    "to_float16": "def to_float16(x):\n    return x.to(tl.float16)",
    "from_bfloat16": "def from_bfloat16(x):\n    return x.to(tl.float32)",
    "round_bfloat16": "def round_bfloat16(x):\n    return x.to(tl.bfloat16).to(tl.float32)",
    "field": "def field(word, mask, flips):\n    return word & mask ^ flips",
    "twice": "def twice(x):\n    return x & 65535 | x << 16",
    **{f"fma_{name}_pair": _fma_pair(name) for name in _PTX_HALF_TYPES},
    **{f"divide{n}": f"def divide{n}(a, b):\n    return tl.div_rn(a, b)" for n in (1, 2, 4)},
}


def _instruction(name: str, operands: str = "x") -> str:
    """Return the expression that applies a unary fp32 PTX instruction."""
    code = f"{name}.f32 $0, $1;"
    return f'tl.inline_asm_elementwise("{code}", "=f,f", [{operands}], tl.float32, True, 1)'


def _divide(count: int) -> str:
    """Return a correctly rounded fp32 division that takes `count` elements at a time.

    PTX's `div.rn` branches for each element, and is slow for a zero numerator. This takes the same
    Newton-Raphson steps, but `count` elements share one range check, and a broadcast divisor needs
    only one reciprocal. No step loses bits while the divisor and the quotient are below 2**60, and
    the numerator is zero or above 2**-60. Outside that range the code falls back to `div.rn`.
    """
    quick, slow = [], []
    for at in range(count):
        q, a, b, r = (f"${at + count * operand}" for operand in range(4))
        # From the second element on, the range check includes that of the earlier elements.
        and_, earlier = (".and", ", safe") if at else ("", "")
        quick += [
            f"mul.rn.f32 q, {a}, {r}; neg.f32 t, {b}; fma.rn.f32 t, t, q, {a};",
            f"fma.rn.f32 t, t, {r}, q; copysign.f32 {q}, q, t;",
            f"abs.f32 t, t; abs.f32 q, {b}; add.f32 t, t, q; "
            + ("add.f32 size, size, t;" if at else "mov.f32 size, t;"),
            f"mov.b32 bits, {a}; mad.lo.u32 bits, bits, 2, -1; "
            f"setp.gt{and_}.u32 safe, bits, 0x43000000{earlier};",
        ]
        slow.append(f"div.rn.f32 {q}, {a}, {b};")
    lines = [
        "{ .reg .f32 q, t, size; .reg .b32 bits; .reg .pred safe;",
        *quick,
        "setp.lt.and.f32 safe, size, 0f5D800000, safe; @safe bra done;",
        *slow,
        "done: }",
    ]
    code = "\n        ".join(lines)
    registers = ",".join(["=&f"] * count + ["f"] * 3 * count)
    return f'''def divide{count}(a, b):
    r = {_instruction("rcp.approx.ftz", "b")}
    r = tl.fma(tl.fma(b * -1.0, r, 1.0), r, r)
    code: tl.constexpr = """
        {code}"""
    return tl.inline_asm_elementwise(code, "{registers}", [a, b, r], tl.float32, True, {count})'''


NVIDIA = PORTABLE | {
    # The `.ftz` instructions flush subnormal results to zero, so the operand is scaled to keep
    # the instruction's result out of that range.
    "quick_div": f"""def quick_div(a, b):
    return a * ({_instruction("rcp.approx.ftz", "b * 0.25")} * 0.25)""",
    "quick_exp": f"""def quick_exp(x):
    root = {_instruction("ex2.approx.ftz", "x * 0.7213475204444817")}
    return root * root""",
    "quick_log": f"def quick_log(x):\n    return {_instruction('lg2.approx')} * 0.6931471805599453",
    "quick_tanh": f"def quick_tanh(x):\n    return {_instruction('tanh.approx')}",
    "quick_sin": f"def quick_sin(x):\n    return {_instruction('sin.approx')}",
    "quick_cos": f"def quick_cos(x):\n    return {_instruction('cos.approx')}",
    # These casts take two elements at a time. Triton's own take one, on a slower unit.
    **{
        f"to_{name}": f"""def to_{name}(x):
    code: tl.constexpr = "cvt.rn.{short}x2.f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(code, "=r,f,f", [x], tl.{name}, True, 2)"""
        for name, short in _PTX_HALF_TYPES.items()
    },
    "from_bfloat16": """def from_bfloat16(x):
    code: tl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, -65536; }"
    return tl.inline_asm_elementwise(code, "=r,=r,r", [x], tl.float32, True, 2)""",
    "round_bfloat16": """def round_bfloat16(x):
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.float32, True, 1)""",
    "field": """def field(word, mask, flips):
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6a;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [word, mask, flips], tl.int32, True, 1)""",
    # Written as moves, the duplication is folded into the instruction that reads its result.
    "twice": """def twice(x):
    code: tl.constexpr = "{ .reg .b16 x, y; mov.b32 {x, y}, $1; mov.b32 $0, {x, x}; }"
    return tl.inline_asm_elementwise(code, "=r,r", [x], tl.int32, True, 1)""",
    **{
        f"fma_{name}_pair": f"""def fma_{name}_pair(a, b, c):
    code: tl.constexpr = "fma.rn.{short}x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)"""
        for name, short in _PTX_HALF_TYPES.items()
    },
    **{f"divide{count}": _divide(count) for count in (1, 2, 4)},
}


def definitions(body: str) -> list[str]:
    """Return the source of each helper that a kernel's body mentions."""
    words = set(re.findall(r"[\w.]+", body))
    return [text for name, text in NVIDIA.items() if name in words]


def portable(source: str) -> str:
    """Return a kernel's source with each helper replaced by its portable form."""
    for name, text in NVIDIA.items():
        source = source.replace(text, PORTABLE[name])
    # AMD's library has this function only under its other name.
    return source.replace("libdevice.rint(", "libdevice.nearbyint(")
