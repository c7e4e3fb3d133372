// The helper functions of generated shaders. A shader gets only those that it mentions.
// An empty line separates one from the next.

// ---- Floats. Shader compilers assume that there is no NaN and no infinity, so tests go by bits.

// The compiler cannot see that this is `x`. So it folds neither `x - x` nor `(x + y) - x`.
// It adds, since two of these in a row would cancel with `^`, and merge with `|`.
fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) + zero); }

// Drivers reassociate and contract floats freely. These four keep each rounding.
fn plus(a: f32, b: f32) -> f32 { return opaque(a + b); }

fn minus(a: f32, b: f32) -> f32 { return opaque(opaque(a) - b); }

fn times(a: f32, b: f32) -> f32 { return opaque(a * b); }

fn times_plus(a: f32, b: f32, c: f32) -> f32 { return opaque(fma(a, b, opaque(c))); }

fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn is_nan(x: f32) -> bool { return size_bits(x) > 0x7f800000u; }

fn is_finite(x: f32) -> bool { return size_bits(x) < 0x7f800000u; }

fn not_a_number() -> f32 { return bitcast<f32>(0x7fc00000u ^ zero); }

// The sum is NaN just if one of the two is.
fn are_ordered(a: f32, b: f32) -> bool { return bitcast<u32>(abs(a) + abs(b)) <= 0x7f800000u; }

fn is_less(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a < b); }

fn is_at_most(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a <= b); }

fn is_equal(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a == b); }

fn maximum(a: f32, b: f32) -> f32 { return select(abs(a) + abs(b), max(a, b), are_ordered(a, b)); }

fn minimum(a: f32, b: f32) -> f32 { return select(abs(a) + abs(b), min(a, b), are_ordered(a, b)); }

fn copy_sign(size: f32, signed: f32) -> f32 {
    return bitcast<f32>(size_bits(size) | (bitcast<u32>(signed) & 0x80000000u));
}

// `c - a * b` without rounding, where the two nearly cancel. A driver's `fma` need not be fused, but
// halves of 12 bits have exact products. It gives zero where those could underflow.
fn residual(a: f32, b: f32, c: f32) -> f32 {
    let heads = bitcast<vec2f>(bitcast<vec2u>(vec2f(a, b)) & vec2u(0xfffff000u));
    let tails = vec2f(a, b) - heads;
    let first = opaque(opaque(c - heads.x * heads.y) - heads.x * tails.y);
    let rest = opaque(first - tails.x * heads.y) - tails.x * tails.y;
    return select(rest, 0.0, size_bits(c) < 0x18000000u);
}

// One step of Newton's method, unless the error is zero, infinite or NaN.
fn corrected(near: f32, error: f32, slope: f32) -> f32 {
    return select(near, times_plus(error, slope, near), bitcast<u32>(error) * 2u - 1u < 0xfeffffffu);
}

// A driver's reciprocal is approximate, and zero for a huge divisor. Many quotients may share it.
// A tiny divisor is scaled too, so that a quotient near one is large enough to be corrected.
fn divide(a: f32, b: f32) -> f32 {
    let scale = select(select(1.0, 0x1p48f, abs(b) < 0x1p-50f), 0x1p-32f, abs(b) > 0x1p125f);
    let x = times(a, scale);
    let y = times(b, scale);
    let reciprocal = opaque(1.0 / y);
    let near = times(x, reciprocal);
    return corrected(near, residual(near, y, x), reciprocal);
}

fn square_root(x: f32) -> f32 {
    let near = opaque(sqrt(x));
    let better = corrected(near, residual(near, near, x), 0.5 / near);
    let root = select(x, better, is_finite(x) & (size_bits(x) >= 0x800000u));
    return select(root, not_a_number(), is_less(x, 0.0));
}

// The exact remainder, by long division of the two significands.
fn remainder(a: f32, b: f32) -> f32 {
    let x = size_bits(a);
    let y = size_bits(b);
    if (x >= 0x7f800000u || y > 0x7f800000u || y < 0x800000u) { return not_a_number(); }
    if (x < y) { return a; }
    let divisor = (y & 0x7fffffu) | 0x800000u;
    var rest = ((x & 0x7fffffu) | 0x800000u) % divisor;
    for (var left = (x >> 23u) - (y >> 23u); left > 0u; left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % divisor;
    }
    return copy_sign(opaque(f32(rest) * 0x1p-23f) * bitcast<f32>(y & 0x7f800000u), a);
}

// The rounding of the product costs a digit once `abs(x)` reaches 10, as it does in CUDA's `__expf`.
fn quick_exp(x: f32) -> f32 { return exp2(times(x, 1.442695f)); }

// Near zero the quotient would cancel, so a fitted polynomial takes over there.
fn hyperbolic_tangent(x: f32) -> f32 {
    let s = x * x;
    let series = -0.33333287 + s * (0.13331561 + s * (-0.053748406 + s * (0.020664603 - s * 0.0057310527)));
    let far = 1.0 - 2.0 / (exp2(abs(x) * 2.88539f) + 1.0);
    return select(copy_sign(far, x), times(x, 1.0 + s * series), size_bits(x) < 0x3f200000u);
}

// `x` as the nearest multiple of a quarter turn, modulo 4, and the angle that is left. It multiplies
// by the 96 bits of 2 / pi that matter at this exponent (Payne and Hanek's reduction).
fn quarter_turns(x: f32) -> vec2f {
    if (size_bits(x) < 0x3f490fdbu) { return vec2f(0.0, x); }
    if (!is_finite(x)) { return vec2f(0.0, not_a_number()); }
    let first = (size_bits(x) >> 23u) - 120u;
    // Four words of 2 / pi. They are selected, since an array with a varying index is slow.
    var words = vec4u(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
    words = select(words, vec4u(words.yzw, 0xf534ddc0u), first >= 32u);
    words = select(words, vec4u(words.yzw, 0xdb629599u), first >= 64u);
    words = select(words, vec4u(words.yzw, 0x3c439041u), first >= 96u);
    words = select(words, vec4u(words.yzw, 0xfe5163abu), first >= 128u);
    let window = (words.xyz << vec3u(first & 31u))
        | ((words.yzw >> vec3u(1u)) >> vec3u(~first & 31u));
    let digits = (size_bits(x) & 0x7fffffu) | 0x800000u;
    let outer = vec2u(wide_product(digits, window.z).y, digits * window.x);
    let turns = long_add(wide_product(digits, window.y), outer);
    let whole = (turns.y + 0x20000000u) >> 30u;
    let angle = long_to_float(vec2u(turns.x, turns.y - (whole << 30u))) * 0x1.921fb6p-62f;
    return select(vec2f(f32(whole), angle), vec2f(f32((4u - whole) & 3u), -angle), x < 0.0);
}

// The sine of an angle that is given as by `quarter_turns`, from Taylor's series.
fn turned_sine(quarters: u32, r: f32) -> f32 {
    let s = r * r;
    let odd = r + r * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    let tail = 1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s * (1.0 / 3628800)));
    let value = select(odd, 1.0 + s * (s * tail - 0.5), (quarters & 1u) != 0u);
    return select(value, -value, (quarters & 2u) != 0u);
}

fn sine(x: f32) -> f32 {
    let turned = quarter_turns(x);
    return turned_sine(u32(turned.x), turned.y);
}

fn cosine(x: f32) -> f32 {
    let turned = quarter_turns(x);
    return turned_sine(u32(turned.x) + 1u, turned.y);
}

// ---- 16-bit floats are held as their bits. Drivers fold away a round trip through their own casts.

// Adding just under half a unit, and a last bit if the kept part is odd, rounds ties to even. The sum
// is of floats, so that a NaN stays one.
fn to_bfloat16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let nudged = bitcast<f32>(bits | ((bits >> 16u) & 1u));
    return bitcast<u32>(fma(bitcast<f32>(bits & 0xff800000u), 0x7fffp-23f, nudged)) >> 16u;
}

fn to_float16(x: f32) -> u32 {
    let size = size_bits(x);
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    // Beside one half, the last bit of an fp32 is worth as much as that of a subnormal fp16.
    let subnormal = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u;
    let bits = select(select(normal, subnormal, size < 0x38800000u), 0x7e00u, is_nan(x));
    return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn from_float16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

// ---- An int64 is held as its low word and its high word.

fn long_of(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31u)); }

fn long_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn long_sub(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn long_neg_if(a: vec2u, negates: bool) -> vec2u { return select(a, long_sub(vec2u(), a), negates); }

fn long_abs(a: vec2u) -> vec2u { return long_neg_if(a, i32(a.y) < 0); }

fn wide_product(a: u32, b: u32) -> vec2u {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let middle = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

fn long_mul(a: vec2u, b: vec2u) -> vec2u {
    return wide_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

fn long_lt(a: vec2u, b: vec2u) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }

// A shift of a word goes by its count modulo 32.
fn long_shl(a: vec2u, count: u32) -> vec2u {
    let low = a.x << count;
    return select(vec2u(low, (a.y << count) | ((a.x >> 1u) >> ~count)), vec2u(0u, low), count >= 32u);
}

// `fill` is the word that comes in from the left.
fn long_shr(a: vec2u, count: u32, fill: u32) -> vec2u {
    let high = (a.y >> count) | ((fill << 1u) << ~count);
    let near = vec2u((a.x >> count) | ((a.y << 1u) << ~count), high);
    return select(near, vec2u(high, fill), count >= 32u);
}

// The quotient toward zero in `xy`, and the remainder in `zw`.
fn long_divide(a: vec2u, b: vec2u) -> vec4u {
    var quotient = long_abs(a);
    let divisor = long_abs(b);
    var rest = vec2u();
    if ((quotient.y | divisor.y) == 0u) {
        rest.x = quotient.x % divisor.x;
        quotient.x /= divisor.x;
    } else {
        for (var bit = 0; bit < 64; bit++) {
            rest = long_shl(rest, 1u) | vec2u(quotient.y >> 31u, 0u);
            let fits = select(rest.y > divisor.y, rest.x >= divisor.x, rest.y == divisor.y);
            rest = select(rest, long_sub(rest, divisor), fits);
            quotient = long_shl(quotient, 1u) | vec2u(u32(fits), 0u);
        }
    }
    return vec4u(long_neg_if(quotient, i32(a.y ^ b.y) < 0), long_neg_if(rest, i32(a.y) < 0));
}

// The lowest bit that is kept says whether any was lost, so the result is rounded only once.
fn long_to_float(a: vec2u) -> f32 {
    let size = long_abs(a);
    let extra = firstLeadingBit(size.y) + 1u;
    let top = long_shr(size, extra, 0u);
    let kept = top.x | u32(any(long_shl(top, extra) != size));
    let result = (f32(kept >> 16u) * 65536.0 + f32(kept & 0xffffu)) * bitcast<f32>((127u + extra) << 23u);
    return select(result, -result, i32(a.y) < 0);
}

fn long_from_float(x: f32) -> vec2u {
    if (size_bits(x) < 0x4f000000u) { return long_of(i32(x)); }
    if (size_bits(x) >= 0x5f000000u) { return vec2u(0u, 0x80000000u); }
    let digits = vec2u((size_bits(x) & 0x7fffffu) | 0x800000u, 0u);
    return long_neg_if(long_shl(digits, (size_bits(x) >> 23u) - 150u), x < 0.0);
}
