"""Random programs as source text. The calls and the changes between them share their statements."""

import random
import textwrap
from typing import NamedTuple

PRELUDE = """
import abc, collections, contextlib, contextvars, copy, dataclasses, enum, functools, io, itertools
import math, operator, random, threading, types, warnings, weakref
import torch
from torch import nn

class Box:
    shared = 1
    def __init__(self, a=1, b=2):
        self.a, self.b = a, b
    def method(self):
        return self.a
    @property
    def twice(self):
        return self.b * 2
    @functools.cached_property
    def cached(self):
        return self.a
    @classmethod
    def of_class(cls):
        return cls.shared

class OtherBox(Box):
    shared = 5
    def method(self):
        return super().method() * 3

class LazyBox(Box):
    def __getattr__(self, name):
        if name == "c":
            return self.a
        raise AttributeError(name)
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
    def __bool__(self):
        return self.a != 1

class SlotBox:
    __slots__ = "a", "b", "c"
    shared = twice = cached = 7
    def __init__(self, a=1, b=2):
        self.a, self.b = a, b
    def method(self):
        return self.b
    of_class = staticmethod(lambda: 3)

@dataclasses.dataclass
class Record(Box):
    a: int = 1
    b: int = 2

class Abstract(abc.ABC):
    pass

class Level(enum.IntEnum):
    LOW, HIGH = 1, 2

Pair = collections.namedtuple("Pair", "a b")

def number(value):
    if isinstance(value, (int, float, torch.Tensor)):
        return value
    return len(value) if isinstance(value, (str, tuple, list, dict, set, collections.deque)) else 9

@contextlib.contextmanager
def swapped(box, value):
    before, box.a = box.a, value
    try:
        yield before
    finally:
        box.a = before

def counting(items):
    for at, item in enumerate(items):
        yield at + number(item)

def adding(amount):
    return lambda value: value + amount

def scaled(value, by=2, *, plus=0):
    return value * by + plus

@functools.lru_cache(maxsize=2)
def remembered(key):
    return key + SETTING

class Holder:
    @property
    def managed(self):
        return self._managed
    @managed.setter
    def managed(self, value):
        self._managed = value

SETTING, LOG, FILE, RANDOM = 1, [], io.StringIO(), random.Random(0)
holder, table, row, local = Holder(), {}, [None] * 8, threading.local()
config, variable = types.ModuleType("config"), contextvars.ContextVar("variable", default=1)
argument, tagged, handles = Holder(), torch.zeros(1), []
"""
# The places that can hold an object. Each is an expression that can be assigned to.
PLACES = [
    *("self.p{}", "self.child.p{}", "GLOBAL{}", "cell{}", "holder.p{}", "table[{}]", "row[{}]"),
    *("local.p{}", "config.p{}", "argument.p{}", "tagged.p{}", "scaled.p{}", "Holder.q{}"),
]
FRESH = {
    "box": ["Box({n})", "OtherBox({n}, {n})", "LazyBox({n})", "SlotBox({n})", "Record({n})"],
    "dict": [
        *("{{'a': {n}, 'b': {n}}}", "{{'b': {n}, 'a': {n}, 0: {n}}}", "collections.Counter('aab')"),
        *("collections.OrderedDict(a={n}, b={n})", "collections.defaultdict(int, a={n})"),
        *("collections.UserDict(a={n}, b={n})", "{{'a': {n}, 'b': 1, Level.LOW: 2, Box: 3}}"),
    ],
    "list": ["[{n}, {n}]", "[{n}, {n}, {n}]", "collections.deque([{n}, {n}], 4)"],
    "set": ["{{{n}, {n}}}", "set()"],
    "tensor": [
        "torch.full([3], {n} * 1.0)",
        "torch.arange(6.0)[{n} :][:3]",
        "torch.arange(6.0)[::2]",
    ],
    "function": [
        *("adding({n})", "scaled", "functools.partial(scaled, by={n})", "abs", "nn.Identity()"),
        *("lambda value: value - SETTING", "operator.neg"),
    ],
    "value": ["{n}", "{n} / 2", "True", "None", "'text'[{n} :]", "({n}, 0)", "Level.HIGH", "-0.0"],
}
# Expressions that change nothing, by the kind of object that `{a}` and `{b}` stand for.
READS = {
    "box": [
        *(
            "{a}.a",
            "{a}.b",
            "{a}.shared",
            "{a}.method()",
            "{a}.twice",
            "{a}.cached",
            "{a}.of_class()",
        ),
        *("getattr({a}, 'c', 4)", "hasattr({a}, 'c')", "isinstance({a}, OtherBox)", "{a} is {b}"),
        *("isinstance({a}, Abstract)", "type({a}).__name__", "bool({a})", "{a} == {b}", "{a}"),
        *("len(getattr({a}, '__dict__', ()))", "operator.attrgetter('a')({a})", "copy.copy({a})"),
        *(
            "copy.deepcopy({a}).b",
            "'{{0.b}}'.format({a})",
            "{a} in [{b}]",
            "len({{id({a}), id({b})}})",
        ),
    ],
    "dict": [
        *(
            "{a}['a']",
            "{a}.get({k})",
            "{a}.get({k}, {n})",
            "{k} in {a}",
            "len({a})",
            "not {a}",
            "{a}",
        ),
        *(
            "next(iter({a}), 0)",
            "list({a}.values())",
            "[*{a}.items()][-1:]",
            "dict({a})",
            "{a} == {b}",
        ),
        *(
            "{{**{a}, 'z': 1}}",
            "{a}.copy()",
            "sum(counting({a}.values()))",
            "{a} is {b}",
            "{a}[{k}]",
        ),
        *("max('ab', key={a}.get)", "list(map({a}.get, 'ab'))", "{a}.keys() & {{'c', 0}}"),
    ],
    "list": [
        *(
            "{a}[0]",
            "{a}[-1]",
            "{a}[{n}]",
            "len({a})",
            "bool({a})",
            "{n} in {a}",
            "list({a})[1:]",
            "{a}",
        ),
        *("sum(map(number, {a}))", "[number(v) * 2 for v in {a}]", "{a} == {b}", "{a}.count({n})"),
        *(
            "tuple(reversed({a}))",
            "dict(enumerate({a}))",
            "list(zip({a}, {b}))",
            "Pair(*[*{a}, 0, 0][:2])",
        ),
        *(
            "any(v is None for v in {a})",
            "f'{{len({a})}}{{{n} in {a}}}'",
            "{a} is {b}",
            "({a},) == ({b},)",
        ),
        *("list(itertools.chain({a}, {b}))", "'%s' % (len({a}),)"),
    ],
    "set": ["{n} in {a}", "len({a})", "sorted({a})", "{a} <= {b}", "{a} | {b}", "{a}", "sum({a})"],
    "tensor": [
        *(
            "{a}",
            "{a} + {b}",
            "{a}[:]",
            "{a}[1]",
            "{a}.detach()",
            "{a}.data",
            "{a}.stride(0)",
            "{a} is {b}",
        ),
        *(
            "{a}[0].item() > 1",
            "{a}.is_contiguous()",
            "{a}.flip(0)",
            "{a}.contiguous()",
            "{a}.to({b})",
        ),
        *("{a}.as_strided([3], [1], 0)", "{a}.storage_offset()", "{a}._version"),
    ],
    "function": [
        "{a}(2)",
        "{a}(x)",
        "list(map({a}, (1, 2)))",
        "{a} is {b}",
        "{a}",
        "callable({a})",
    ],
    "value": [
        *(
            "{a}",
            "{a} is None",
            "{a} == {b}",
            "repr({a})",
            "1 if {a} else 2",
            "isinstance({a}, int)",
        ),
        *("type({a}).__name__", "math.copysign(1, number({a}))", "{{{a}: 1}}.get({b}, 0)"),
    ],
}
OTHER_READS = [
    *(
        "SETTING",
        "variable.get()",
        "remembered({n})",
        "self.training",
        "self.child(x)",
        "x",
        "x[1:].sum()",
    ),
    *(
        "scaled(2)",
        "len(x)",
        "torch.is_grad_enabled()",
        "torch.ones(1).dtype.itemsize",
        "adding(SETTING)",
    ),
    *(
        "Box(x + 1)",
        "types.SimpleNamespace(a=x * 2)",
        "Pair(x, SETTING)",
        "torch.rand(3)",
        "abs(-2)",
    ),
]
# Statements. `{v}` is any expression.
WRITES = {
    "box": [
        *("{a}.a = {n}", "{a}.c = {v}", "{a}.b = {b}.a", "setattr({a}, 'c', {v})", "del {a}.c"),
        *(
            "{a}.a = 3 - {a}.a",
            "with swapped({a}, {n}): y = y + number({v})",
            "vars({a}).pop('cached', 0)",
        ),
        *("vars({a}).update(c={n})", "{a}.shared = {n}"),
    ],
    "dict": [
        *(
            "{a}[{k}] = {v}",
            "{a}[{k}] = {n}",
            "{a}.pop({k}, 0)",
            "{a}.setdefault({k}, {n})",
            "del {a}[{k}]",
        ),
        *(
            "{a}.update(c={n})",
            "{a}['a'] = {a}.pop('a', 1)",
            "{a}.update({b})",
            "{a}.move_to_end('a')",
        ),
        *("{a}['c'] = 1; del {a}['c']", "{a}.clear(); {a}['a'] = {n}"),
    ],
    "list": [
        *("{a}.append({v})", "{a}[0] = {v}", "{a}.reverse()", "{a}.extend([{n}])", "{a} += [{n}]"),
        *("{a}.append({a}.pop())", "{a}[:] = [{n}, {n}]", "{a}[0], {b}[-1] = {b}[-1], {a}[0]"),
        *("{a}.clear(); {a}.extend(({n}, {n}))", "first, *rest = {a}; kept.append(rest)"),
    ],
    "set": ["{a}.add({n})", "{a}.discard({n})", "{a} |= {b}", "{a} ^= {{{n}}}"],
    "tensor": [
        *(
            "{a}.add_(1)",
            "{a}.copy_(x)",
            "{a}[1:].mul_(0.5)",
            "{a} -= {b}",
            "{a}[0] = {n}",
            "{a} = {b} + 1",
        ),
        *(
            "{a}.data.neg_()",
            "{a} = {b}[:]",
            "{a} = {b}.detach()",
            "{a}.data = {b}.data",
            "{a} = x",
        ),
    ],
    "function": ["{a} = adding({n})"],
    "value": ["{a} = {v}", "{a} = not {a}", "{a}, {b} = {b}, {a}"],
}
OTHER_WRITES = [
    *("LOG.append({v})", "SETTING = {n}", "variable.set({n})", "x.add_(1)", "holder.managed = {v}"),
    *("variable.reset(variable.set({n}))", "warnings.warn('careful')", "self.child.weight.add_(1)"),
]
UNKNOWN = ["print(number({v}), file=FILE)", "y = y + RANDOM.randrange(3)", "Box.shared = {n}"]
# These are made only between calls.
CHANGES = [
    *("Box.shared = {n}", "Box.method = lambda self: {n}", "OtherBox.twice = {n}", "SETTING = {n}"),
    *(
        "scaled.__defaults__ = ({n},)",
        "scaled.__kwdefaults__['plus'] = {n}",
        "remembered.cache_clear()",
    ),
    *("Abstract.register(OtherBox)", "self.train(not self.training)", "abs = lambda value: {n}"),
    "handles.append(self.child.register_forward_hook(lambda m, i, out: out + SETTING))",
    "handles.append(self.register_forward_hook(lambda m, i, out: LOG.append(out[0])))",
    "handles.append(self.child.register_forward_pre_hook(lambda m, i: i[0] * {n}, prepend=True))",
    *("handles and handles.pop().remove()", "self.child.weight = torch.full([3], {n} * 1.0)"),
    *("self.child.__class__ = random.Random({n}).choice([Child, OtherChild])", "variable.set({n})"),
    *("adding.__code__ = (lambda amount: lambda value: value * amount).__code__", "LOG.clear()"),
]
TEMPLATE = """
class Child(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(3))
    def forward(self, x):
        return x * self.weight

class OtherChild(Child):
    def forward(self, x):
        return super().forward(x) - 1

def build():
    {cells} = None

    class Model(nn.Module):
        def forward(self, x, argument):
            {declarations}
            y, kept = x * 1, []
{forward}
            return y, kept

    def change(self, x, which):
        {declarations}
        y, kept = x, []
{changes}

    return Model(), change, lambda: [{places}]

model, change, places = build()
model.child = Child()
self = model
change(model, torch.ones(3), -1)
"""
CALLS = 16


class Program(NamedTuple):
    """Source that defines `model`, and for each call the change that comes before it, if any."""

    source: str
    schedule: list[int | None]


def generate(seed):
    return _Writer(random.Random(seed)).program()


class _Writer:
    def __init__(self, rng):
        self._rng = rng
        kinds = rng.sample(list(FRESH), rng.randint(1, 3))
        # Two places of a kind may come to hold one object.
        self._places = [
            (kind, rng.choice(PLACES).format(at)) for at, kind in enumerate([*kinds, *kinds])
        ]

    def program(self):
        rng, names = self._rng, [place for _, place in self._places]
        setup = [f"{place} = {self._fresh(kind)}" for kind, place in self._places]
        changes = [self._change() for _ in range(4)]
        branches = [("-1", "\n".join(setup)), *enumerate(changes)]
        cells = ["cell", *(name for name in names if name.startswith("cell"))]
        variables = ["SETTING", "abs", *(name for name in names if name.startswith("GLOBAL"))]
        source = TEMPLATE.format(
            cells=" = ".join(cells),
            declarations=f"global {', '.join(variables)}; nonlocal {', '.join(cells)}",
            forward=_indented(self._block(rng.randint(1, 5), depth=2), 3),
            changes=_indented(
                "\n".join(f"if which == {n}:\n{_indented(own)}" for n, own in branches), 2
            ),
            places=", ".join(names),
        )
        schedule = [
            rng.randrange(4) if at > 2 and rng.random() < 0.3 else None for at in range(CALLS)
        ]
        return Program(source, schedule)

    def _block(self, length, depth):
        return "\n".join(self._statement(depth) for _ in range(length))

    def _statement(self, depth):
        rng, chance = self._rng, self._rng.random()
        if chance < 0.3:
            return f"y = y * 0.5 + number({self._read()})"
        if chance < 0.5:
            return f"kept.append({self._read()})"
        if chance < 0.78 or not depth:
            return self._write()
        if chance < 0.8:
            return self._fill(rng.choice(UNKNOWN))
        first, second = (_indented(self._block(rng.randint(1, 2), depth - 1)) for _ in range(2))
        return rng.choice(
            [
                f"if torch.as_tensor(number({self._read()})).max() > 1:\n{first}\nelse:\n{second}",
                f"if {self._read()} is None:\n{first}\n    raise ValueError(len(kept))",
                f"try:\n{first}\nexcept (LookupError, AttributeError, TypeError):\n{second}",
                f"try:\n{first}\nfinally:\n{second}",
                f"for _ in range(2):\n{first}",
                f"with torch.no_grad(), contextlib.suppress(LookupError, AttributeError):\n{first}",
            ]
        )

    def _change(self):
        rng, chance = self._rng, self._rng.random()
        kind, place = rng.choice(self._places)
        if chance < 0.25:
            return f"{place} = {self._fresh(kind)}"
        if chance < 0.4:
            return self._fill(
                rng.choice(["{a} = {b}", "{a} = copy.copy({b})", "{a}, {b} = {b}, {a}"]), kind
            )
        return self._write() if chance < 0.8 else self._fill(rng.choice(CHANGES))

    def _read(self):
        kind, _ = self._rng.choice(self._places)
        options = READS[kind] if self._rng.random() < 0.8 else OTHER_READS
        return f"({self._fill(self._rng.choice(options), kind)})"

    def _write(self):
        kind, _ = self._rng.choice(self._places)
        return self._fill(
            self._rng.choice(WRITES[kind] if self._rng.random() < 0.8 else OTHER_WRITES), kind
        )

    def _fresh(self, kind):
        return self._fill(self._rng.choice(FRESH[kind]))

    def _fill(self, template, kind=None):
        rng = self._rng
        places = [place for own, place in self._places if own == kind] or [None]
        while "{n}" in template:
            template = template.replace("{n}", str(rng.randrange(4)), 1)
        value = self._read() if "{v}" in template else None
        key = rng.choice(["'a'", "'b'", "'c'", "0", "1"])
        return template.format(a=rng.choice(places), b=rng.choice(places), k=key, v=value)


def _indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)
