"""From random bytes to the lines of a program. Each line is run as it is made, to learn its shapes.

Only what matches eager bit for bit feeds comparisons, rounding and indices, and nothing is asked
that eager leaves undefined. Gradients are sums, so they need either float64 or exact numerics.
"""

import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

DTYPES = ["float32"] * 4 + [
    "bfloat16",
    "float16",
    "float64",
    "int64",
    "int32",
    "uint8",
    "int8",
    "bool",
    "complex64",
]
WIDE_DTYPES = ["float64"] * 8 + ["int64", "bool", "complex128"]
# Whether a program takes gradients, and the types of its inputs.
KINDS = {"values": (False, DTYPES), "gradients": (True, DTYPES), "wide": (True, WIDE_DTYPES)}
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 17]
SCALARS = ["2", "0.5", "-3", "0.1", "1", "0", "-0.0", "7.25", "True", "300", "1e4"]
MAX_ELEMENTS = 4000
EXACT_UNARY = [
    "neg",
    "abs",
    "relu",
    "sign",
    "floor",
    "round",
    "logical_not",
    "isnan",
    "square",
    "clone",
]
CLOSE_UNARY = ["sigmoid", "tanh", "cos", "erf", "atan"]
# These are smooth everywhere, or have only poles that eager and we both hit exactly.
SPECIAL = "erfc gammaln digamma i0e i1e bessel_j0 entr log_ndtr spherical_bessel_j0 airy_ai".split()
ACTIVATIONS = ["gelu", "silu", "softplus", "elu", "mish", "logsigmoid", "leaky_relu"]
BINARY = ["+", "-", "*", "/", "+", "*", "<", "==", ">="]
INTEGER_BINARY = ["&", "|", "^", "//", "%", ">>"]


def sample(seed, shape, dtype, device):
    """Quarters, so that sums are exact, with now and then a NaN, an infinity or a -0."""
    if dtype.is_complex:
        parts = (sample(own, shape, dtype.to_real(), device) for own in (seed, seed + 24))
        return torch.complex(*parts)
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-20, 21, shape, generator=generator)
    if not dtype.is_floating_point:
        return (values > 0 if dtype is torch.bool else values.to(dtype)).to(device)
    values = values / (4 if seed % 3 else 7)
    if seed % 8 == 7:
        values.view(-1)[:: 1 + seed % 5 * 3] = [math.nan, math.inf, -math.inf, -0.0][seed // 8 % 4]
    return values.to(device, dtype)


def namespace(device):
    return {
        "torch": torch,
        "F": F,
        "sample": sample,
        "device": device,
        "seen": [],
        "sync": _nothing,
    }


def _nothing(*tensors):
    pass


@dataclass
class Program:
    inputs: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    # Variables that need only be close to eager's.
    close: set[str] = field(default_factory=set)
    numerics: str = "eager"

    def __str__(self):
        start = f"with fuse(numerics={self.numerics!r}):"
        return "\n".join([*self.inputs, start, *(f"    {line}" for line in self.lines)])


class Writer:
    def __init__(self, device, kind):
        self.differentiable, self.dtypes = KINDS[kind]
        self.program, self.device = Program(), device
        self.scope = namespace(device)
        self.names = []
        # The storages that are seen as two types.
        self.reinterpreted = set()
        self.count = 0
        self.random = random.Random()

    def step(self, seed):
        self.random.seed(seed)
        self.pick = self.random.choice
        if not self.names:
            self.input(self.shape())
        # Recent variables are likelier, so that chains grow.
        name = self.pick(self.names[-2:] * 2 + self.names)
        makers = [self.view] * 5 + [self.binary] * 5 + [self.write] * 4 + [self.layout] * 3
        makers += [self.unary, self.reduce] * 2 + [self.index, self.composite, self.host, self.cast]
        makers += [self.accumulate] * 2 + [self.search, self.special]
        if self.scope[name].is_complex():
            makers = [self.view, self.layout, self.host, self.accumulate] + [self.complex] * 5
        if name in self.program.close:
            makers = [self.view, self.layout, self.host]
        if self.scope[name].requires_grad:
            makers += [self.backward] * 2 + [self.composite] * 4 * (name not in self.program.close)
        self.pick(makers)(name, self.scope[name])

    def shape(self):
        return [self.pick(SIZES) for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 4]))]

    def fresh(self):
        self.count += 1
        return f"t{self.count}"

    def input(self, shape, dtype=None):
        name, seed = self.fresh(), self.random.randrange(1000)
        dtype = dtype or f"torch.{self.pick(self.dtypes[: -1 if self.names else None])}"
        line = f"{name} = sample({seed}, {list(shape)}, {dtype}, device)"
        if self.differentiable and ("float" in str(dtype) or "complex" in str(dtype)):
            # A leaf cannot be written to.
            line = f"leaf_{line}.requires_grad_(); {name} = leaf_{name}.clone()"
        exec(line, self.scope)
        self.program.inputs.append(line)
        self.names.append(name)
        return name

    def run(self, line):
        """A line that eager refuses stays: the fused run must refuse it too."""
        self.program.lines.append(line)
        try:
            exec(line, self.scope)
        except (RuntimeError, TypeError, IndexError, ValueError):
            return False
        finally:
            tracked = (t for t in self.scope.values() if getattr(t, "requires_grad", False) is True)
            if any(t.dtype.to_real() is not torch.float64 for t in tracked):
                self.program.numerics = "exact"
        return True

    def backward(self, name, x):
        seed = self.random.randrange(100) * 8
        grad = f"sample({seed}, {list(x.shape)}, {x.dtype}, device)"
        self.run(f"{name}.backward({grad}, retain_graph=True)")

    def assign(self, expression, close=False):
        name = self.fresh()
        if self.run(f"{name} = {expression}"):
            self.names.append(name)
            self.program.close.update([name] * close)
            # Most intermediates of real code are dead by the time that they are flushed.
            if self.scope[name].numel() > MAX_ELEMENTS:
                self.drop(name)
            elif len(self.names) > 2 and self.random.random() < 0.5:
                self.drop(self.names[-2])

    def drop(self, name):
        self.run(f"del {name}")
        self.names.remove(name)

    def partner(self, shape, dtype=None):
        """An exact variable that broadcasts to the shape."""
        fitting = [
            name
            for name in self.names
            if name not in self.program.close
            and dtype in (None, self.scope[name].dtype)
            and (dtype or not self.scope[name].is_complex())
            and self.scope[name].dim() <= len(shape)
            and all(
                a in (1, b) for a, b in zip(self.scope[name].shape[::-1], shape[::-1], strict=False)
            )
        ]
        if fitting and self.random.random() < 0.7:
            return self.pick(fitting)
        kept = shape[self.random.randint(0, len(shape)) * self.pick([0, 1]) :]
        return self.input([self.pick([size, size, size, 1]) for size in kept], dtype)

    def dim(self, x):
        return self.random.randrange(max(x.dim(), 1))

    def slices(self, x):
        def one(size):
            start = self.random.randrange(size)
            stop = self.random.randint(start + 1, size)
            return self.pick([":", ":", f"{start}:{stop}", f"{start}::2", f"{start}", f":{stop}"])

        return ", ".join(map(one, x.shape)) or "..."

    def view(self, name, x):
        order = self.random.sample(range(x.dim()), x.dim())
        factor = self.pick([n for n in range(1, 13) if x.numel() % n == 0])
        forms = [f"[{self.slices(x)}]"] * 3 + [f".permute({order})"] * 2
        forms += [f".reshape({factor}, -1)", f".reshape(-1, {factor})", ".flatten()"]
        forms += [f".unsqueeze({self.dim(x)})", f".expand({[2, *x.shape]})"] * (x.dim() < 4)
        forms += [".diagonal()"] * (x.dim() > 1)
        forms += [f".unfold(0, 2, {self.pick([1, 2])})"] * (0 < x.dim() < 4 and len(x) > 1)
        self.assign(name + self.pick(forms), name in self.program.close)

    def unary(self, name, x):
        if self.random.random() < 0.25:
            self.assign(f"{name}.{self.pick(CLOSE_UNARY)}()", close=True)
        elif not has_negative_zero(x):
            self.assign(f"{name}.{self.pick(EXACT_UNARY)}()")

    def cast(self, name, x):
        dtype = getattr(torch, self.pick(self.dtypes))
        if dtype.is_complex:
            self.assign(f"{name}.to({dtype})")
        elif dtype.itemsize == x.element_size() and torch.bool not in (dtype, x.dtype):
            if not x.isnan().any() and not (x.dim() and x.stride(-1) != 1):
                self.assign(f"{name}.view({dtype})")
                self.reinterpreted.add(x.untyped_storage())
        elif converts(x, dtype):
            self.assign(f"{name}.to({dtype})")

    def binary(self, name, x):
        other = self.pick([self.pick(SCALARS), *[self.partner(x.shape)] * 2])
        y = eval(other, self.scope)
        whole = not x.is_floating_point() and not torch.as_tensor(y).is_floating_point()
        operator = self.pick(BINARY + INTEGER_BINARY * whole)
        if operator in ("//", "%") and self.device != "cpu":
            divisor = torch.as_tensor(y).to(torch.result_type(x, y))
            operator = operator if divisor.all() else "+"
        forms = [f"{name} {operator} {other}"] * 4
        forms += [
            f"{other} {self.pick(BINARY)} {name}",
            f"torch.where({name} > 1, {name}, {other})",
        ]
        if not has_negative_zero(x) and not has_negative_zero(torch.as_tensor(y)):
            forms += [f"{name}.clamp(min={other})"]
        self.assign(self.pick(forms))

    def write(self, name, x):
        target = self.pick([name, f"{name}[{self.slices(x)}]"])
        place = eval(target, self.scope)
        source = self.partner(place.shape)
        y = self.scope[source]
        if any(n > 1 and step == 0 for n, step in zip(x.shape, x.stride(), strict=True)):
            return
        if not is_disjoint(x) or not converts(y, x.dtype):
            return
        # The other type would show the payload of a NaN, which need not be eager's.
        finite = x.isfinite().all() and y.to(x.dtype).isfinite().all()
        if x.untyped_storage() in self.reinterpreted and not finite:
            return
        if y.untyped_storage() is x.untyped_storage():
            source = self.pick([f"{source}.clone()", f"({source} * 1)"])
        mirrored = f"{target}.flip({list(range(place.dim()))})"
        forms = [f"{target}.{op}_({source})" for op in ("add", "mul", "copy", "copy", "sub")]
        if x.dim() and x.shape[-1] > 1:
            half = x.shape[-1] // 2
            forms += [f"{name}[..., 1::2].sub_({name}[..., : {2 * half} : 2])"]
        forms += [f"{target}.fill_({self.pick([0, 1, 5])})", f"{target}.copy_({mirrored})"]
        forms += [f"{target} += {source}", f"{target}.mul_({target})", f"{target}.add_(1)"]
        forms += [
            f"{target}.masked_fill_({source} > 0, 3)",
            f"torch.add({target}, {source}, out={target})",
        ]
        self.run(self.pick(forms))

    def layout(self, name, x):
        dim, shift = self.dim(x), self.random.randint(-3, 3)
        forms = [f"{name}.contiguous()", f"{name}.repeat({[self.pick([1, 2]) for _ in x.shape]})"]
        pieces = (
            f"[{name}, {name}.{'conj' if x.is_complex() else 'neg'}()] * {self.pick([1, 1, 6])}"
        )
        forms += [f"torch.stack({pieces}, {self.random.randint(0, x.dim())})"] * (x.dim() < 4)
        if x.dim():
            shape = list(x.shape)
            shape[dim] = self.pick(SIZES[:6])
            pads = [self.random.randint(-1, 2) for _ in range(2 * self.random.randint(1, x.dim()))]
            forms += [
                f"{name}.flip({dim})",
                f"{name}.roll({shift}, {dim})",
                f"{name}.roll({shift})",
            ]
            forms += [f"F.pad({name}, {pads}, value=1)"] * (min(x.shape) > 2 or min(pads) >= 0)
            forms += [f"torch.cat([{name}, {name}.flip({dim})], {dim})", "piece"]
        forms += [f"{name}.tril({shift})", f"{name}.triu({shift})"] * (x.dim() > 1)
        form = self.pick(forms)
        if form == "piece":
            form = f"torch.cat([{self.input(shape, x.dtype)}, {name}], {dim})"
        self.assign(form, name in self.program.close)

    def reduce(self, name, x):
        dims = self.random.sample(range(x.dim()), self.random.randint(min(1, x.dim()), x.dim()))
        dim, keep = self.dim(x), self.pick([True, False])
        forms = [f"{name}.{op}({dim}, {keep})" for op in ("argmax", "argmin", "any", "all")]
        forms += [f"{name}.max({dim}, {keep})[{self.pick([0, 1])}]"]
        if not has_negative_zero(x):
            forms += [f"{name}.amax({dims}, {keep})", f"{name} - {name}.amin({dims}, True)"]
        if sums_exactly(x):
            forms += [f"{name}.sum({dims}, {keep})", f"{name} * {name}.sum({dims}, True)"] * 3
            forms += [f"{name}.cumsum({dim})"] * (x.element_size() > 2 and not has_negative_zero(x))
        self.assign(self.pick(forms))

    def composite(self, name, x):
        if x.dim() and x.dtype in (torch.float32, torch.float64) and (x.abs() < 10).all():
            dim = self.dim(x)
            forms = [
                f"{name}.{op}({dim})" for op in ("softmax", "log_softmax", "logsumexp", "mean")
            ]
            forms += [f"{name}.var({dim}, correction=0)", f"{name}.norm(dim={dim})"]
            forms += [f"F.{self.pick(ACTIVATIONS)}({name})"] * 2
            if x.dim() == 3:
                window = f"{name}, {self.pick([2, 3])}, {self.pick([1, 2])}, 1"
                forms += [f"F.avg_pool1d({window})", f"F.pad({name}, (1, 2), 'replicate')"]
                forms += [f"F.max_pool1d({window})", f"F.group_norm({name}, 1, eps=1.0)"]
            self.assign(
                self.pick([*forms, f"F.layer_norm({name}, {x.shape[-1:]}, eps=1.0)"]), close=True
            )

    def index(self, name, x):
        if not x.dim():
            return
        dim = self.dim(x)
        size, before = x.shape[dim], ":, " * dim
        order = f"torch.tensor({self.random.sample(range(size), (size + 1) // 2)}, device=device)"
        ranks = f"{name}.argmax({dim}, True)"
        reads = [f"{name}.index_select({dim}, {order})", f"{name}[{before}{order} - {size}]"]
        reads += [f"{name}.gather({dim}, {ranks})", f"{name}.scatter({dim}, {ranks}, 1)"]
        writes = [f"{name}[{before}{order}] += {name}.new_ones(())", f"{name}[{name} > 1] = 0"]
        writes += [
            f"{name}.index_copy_({dim}, {order}, {name}[{before}:{(size + 1) // 2}].flip(0))"
        ]
        if is_disjoint(x) and self.random.random() < 0.4:
            self.run(self.pick(writes))
        else:
            self.assign(self.pick(reads))

    def accumulate(self, name, x):
        if not x.dim() or x.element_size() == 2:
            return
        dim = self.dim(x)
        places = [self.random.randrange(x.shape[dim]) for _ in range(self.random.randint(1, 7))]
        shape = [*x.shape[:dim], len(places), *x.shape[dim + 1 :]]
        source = self.partner(shape, x.dtype)
        if not sums_exactly(x) or not sums_exactly(self.scope[source].expand(shape)):
            return
        at, values = f"torch.tensor({places}, device=device)", f"({source} * 1).expand({shape})"
        spread = f"{at}.view({[-1 if d == dim else 1 for d in range(x.dim())]}).expand({shape})"
        forms = [f"index_add({dim}, {at}, {values})", f"scatter_add({dim}, {spread}, {values})"]
        forms += [f"index_put([{at}], {values}, accumulate=True)"] * (dim == 0)
        if not (x.is_complex() or has_negative_zero(x) or has_negative_zero(self.scope[source])):
            options = (
                f"{self.pick(['amax', 'amin', 'sum'])!r}, include_self={self.pick([0, 1]) > 0}"
            )
            forms += [f"scatter_reduce({dim}, {spread}, {values}, {options})"]
        form = self.pick(forms)
        if is_disjoint(x) and x.untyped_storage() not in self.reinterpreted and self.pick([0, 1]):
            self.run(f"{name}.{form.replace('(', '_(', 1)}")
        else:
            self.assign(f"{name}.{form}")

    def search(self, name, x):
        other, right = self.partner(x.shape, x.dtype), self.pick([True, False])
        forms = [f"{name}.{op}({self.dim(x)})[{self.pick([0, 1])}]" for op in ("cummax", "cummin")]
        forms += [f"torch.bucketize({name}, {other}.flatten(), right={right})"]
        forms += [f"torch.isin({name}, {other}.flatten()[:20])"]
        self.assign(self.pick(forms))

    def special(self, name, x):
        if x.dtype in (torch.float32, torch.float64) and not (x.abs() > 100).any():
            forms = [f"torch.special.{self.pick(SPECIAL)}({name})"] * 3
            forms += [f"{name}.logcumsumexp({self.dim(x)})"]
            self.assign(self.pick(forms), close=True)

    def complex(self, name, x):
        """Sums and products of small quarters are exact, whether or not they use an FMA."""
        other = self.partner(x.shape, x.dtype)
        y, dim = self.scope[other], self.dim(x)
        forms = [f"{name}.{part}" for part in ("real", "imag", "conj()", "conj().imag")]
        forms += [f"{name} == {other}", f"torch.complex({name}.imag, {other}.real)"]
        close = [f"{name}.{op}()" for op in ("abs", "angle", "log", "sqrt", "sgn")]
        writes = [f"{name}.real.copy_({name}.imag)", f"{name}[{self.slices(x)}] = 2j"]
        if all(sums_exactly(own) and not (own.abs() > 40).any() for own in (x, y)):
            forms += [f"{name} {op} {own}" for op in "+-**" for own in (other, "(2-1j)")]
            forms += [f"{name}.sum({dim})"]
            close += [f"{name} / {other}", f"{name}.exp()", f"{name}.mean({dim})"]
            writes += [f"{name}.mul_({name})", f"{name}.{self.pick(['add', 'mul'])}_({other} * 1)"]
        if self.random.random() < 0.25 and is_disjoint(x):
            self.run(self.pick(writes))
        else:
            form = self.pick(forms + close)
            self.assign(form, close=form in close)

    def host(self, name, x):
        reads = [f"seen.append({name}.tolist())"] * (name not in self.program.close)
        self.run(self.pick([*reads, f"sync({name})", f"sync({name})", "sync()"]))


def has_negative_zero(x):
    """Which of two equal zeros a maximum returns depends on where they lie."""
    return x.is_floating_point() and bool(((x == 0) & x.signbit()).any())


def converts(x, dtype):
    """A float that an integer type cannot hold has no defined conversion."""
    if not x.is_floating_point() or dtype.is_floating_point or dtype is torch.bool:
        return True
    return bool(((x.double() >= max(torch.iinfo(dtype).min, -1e9)) & (x.double() <= 127)).all())


def sums_exactly(x):
    if x.is_complex():
        return sums_exactly(x.real) and sums_exactly(x.imag)
    if not x.is_floating_point():
        return True
    finite = x.double().nan_to_num(0, 0, 0)
    # Eager's 16-bit sums may round their partial results.
    limit = 2**16 if x.element_size() > 2 else 2**4
    return bool((finite * 16 == (finite * 16).round()).all() and finite.abs().sum() < limit)


def is_disjoint(x):
    """Whether no two elements share memory, so that a write has one result."""
    reach = 0
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and step <= reach:
            return False
        reach += (size - 1) * step
    return True


def write_program(seeds, device, kind):
    writer = Writer(device, kind)
    for seed in seeds:
        writer.step(seed)
    for name in [name for name in writer.names if writer.scope[name].requires_grad][-3:]:
        writer.backward(name, writer.scope[name])
    return writer.program
