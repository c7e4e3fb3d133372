// Faster forms of some helpers of library.wgsl, which only some drivers compute rightly.
// Each line `// == NAME` begins a set. `native_HELPER` stands in for `HELPER` on an adapter where its
// set's `NAME_agrees` holds for every 16-bit number.

// == fma
// Where `fma` is fused and the driver leaves it as it is written, it keeps a rounding at no cost.

fn unknown_one() -> f32 { return bitcast<f32>(0x3f800000u ^ zero); }

fn native_plus(a: f32, b: f32) -> f32 { return fma(a, unknown_one(), b); }

fn native_minus(a: f32, b: f32) -> f32 { return fma(-b, unknown_one(), a); }

fn native_times(a: f32, b: f32) -> f32 { return fma(a, b, bitcast<f32>(0x80000000u ^ zero)); }

fn native_times_plus(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }

fn native_residual(a: f32, b: f32, c: f32) -> f32 { return fma(-a, b, c); }

// The first sum adds just under half of the last bit, or just over if the kept part is odd.
fn native_to_bfloat16(x: f32) -> u32 {
    let nudged = fma(bitcast<f32>(bitcast<u32>(x) & 0xff810000u), 0xffp-32f, x);
    return bitcast<u32>(fma(bitcast<f32>(bitcast<u32>(x) & 0xff800000u), 0x7fffp-23f, nudged)) >> 16u;
}

fn fma_agrees(n: u32) -> bool {
    let a = bitcast<f32>(0x3f800000u | ((n * 0x9e3779b1u) >> 9u));
    let b = bitcast<f32>(0x3f800000u | ((n * 0x85ebca6bu) >> 9u));
    let tie = bitcast<f32>((n << 16u) | 0x8000u);
    let c = select(1.0, tie, size_bits(tie) > 0x8000000u);
    return is_same(native_residual(a, b, times(a, b)), residual(a, b, times(a, b)))
        & is_same(native_minus(native_plus(a, c), c), minus(plus(a, c), c))
        & is_same(native_minus(native_plus(2.0, c), 2.0), minus(plus(2.0, c), 2.0))
        & is_same(native_plus(-1e6, native_plus(1e6, b)), plus(-1e6, plus(1e6, b)))
        & is_same(native_plus(a, native_times(b, b)), plus(a, times(b, b)))
        & is_same(native_plus(native_times(a, a), b), plus(times(a, a), b))
        & is_same(native_times(native_times(a, 1e-3), 1e3), times(times(a, 1e-3), 1e3))
        & is_same(native_times_plus(a, b, native_times(a, a)), times_plus(a, b, times(a, a)))
        & is_same(native_minus(c, c), minus(c, c))
        & is_same(bitcast<f32>(native_to_bfloat16(c) << 16u), bitcast<f32>(to_bfloat16(c) << 16u));
}

// == from_float16

fn native_from_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }

fn from_float16_agrees(n: u32) -> bool { return is_same(native_from_float16(n), from_float16(n)); }

// == to_float16

// Adding the zero keeps the driver from folding a round trip away.
fn native_to_float16(x: f32) -> u32 { return (pack2x16float(vec2f(x, 0.0)) + zero) & 0xffffu; }

fn to_float16_agrees(n: u32) -> bool {
    let x = from_float16(n);
    let tie = opaque(x + from_float16(n + 1u)) * 0.5;
    let past = bitcast<f32>(bitcast<u32>(tie) + 1u);
    return rounds_alike(x) & rounds_alike(tie) & rounds_alike(past) & rounds_alike(x * 4097.0);
}

fn rounds_alike(x: f32) -> bool {
    return is_same(from_float16(native_to_float16(opaque(x))), from_float16(to_float16(opaque(x))));
}

fn is_same(a: f32, b: f32) -> bool {
    return (bitcast<u32>(a) == bitcast<u32>(b)) | (is_nan(a) & is_nan(b));
}
