// Faster forms of some helpers of library.wgsl, which only some drivers compute rightly.
// `native_NAME` stands in for `NAME` on an adapter where `NAME_agrees` holds for every 16-bit number.

fn native_residual(a: f32, b: f32, c: f32) -> f32 { return fma(-a, b, c); }

fn residual_agrees(n: u32) -> bool {
    let a = bitcast<f32>(0x3f800000u | ((n * 0x9e3779b1u) >> 9u));
    let b = bitcast<f32>(0x3f800000u | ((n * 0x85ebca6bu) >> 9u));
    return is_same(native_residual(a, b, opaque(a * b)), residual(a, b, opaque(a * b)));
}

fn native_from_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }

fn from_float16_agrees(n: u32) -> bool { return is_same(native_from_float16(n), from_float16(n)); }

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
