"""Small modules that read or write Python state in unusual ways. They run on the CPU."""

import torch

IMPORTS = """
import collections, contextvars, functools, itertools, threading
import numpy as np
import torch
from torch import nn
"""


def _case(source, change):
    """`source` defines the module M. `change` runs halfway, and may set the input's length n."""

    def case(device, wrap):
        names = {"__name__": __name__, "n": 4, "log": None}
        exec(IMPORTS + source, names)
        module, seen = names["M"](), []
        call = wrap(module)
        with torch.no_grad():
            for i in range(14):
                if i == 7:
                    exec(change, names)
                y = call(torch.arange(1.0, names["n"] + 1) + i)
                seen.append((y, repr((names["log"], names.get("N"), getattr(module, "n", 0)))))
        if "h" in names:
            names["h"].remove()
        return seen

    return case


case_callees_global = _case(
    """
K = 2
def g(x):
    return x * K
class M(nn.Module):
    def forward(self, x):
        return g(x)
""",
    "K=3",
)


case_shadowed_builtin = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * abs(-2)
""",
    "abs=lambda v:5",
)


case_defaults = _case(
    """
def g(x, k=2):
    return x * k
class M(nn.Module):
    def forward(self, x):
        return g(x)
""",
    "g.__defaults__=(3,)",
)


case_patched_method = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return self.h(x)
    def h(self, x):
        return x * 2
""",
    "M.h=lambda s,x:x*3",
)


case_step_counter = _case(
    """
class M(nn.Module):
    n = 0
    def forward(self, x):
        self.n += 1
        return x * 2 if self.n < 9 else x * 3
""",
    "pass",
)


case_global_counter = _case(
    """
N = 0
class M(nn.Module):
    def forward(self, x):
        global N
        N += 1
        return x * 2 if N < 9 else x * 3
""",
    "pass",
)


case_hook_appends = _case(
    """
log = []
class M(nn.Module):
    def forward(self, x):
        log.append(x + 1)
        return x * 2
""",
    "pass",
)


case_global_hook = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * 2
""",
    "h=nn.modules.module.register_module_forward_hook(lambda m,i,o:o+1 if type(m) is M else None)",
)


case_contextvar = _case(
    """
v = contextvars.ContextVar('v', default=2)
class M(nn.Module):
    def forward(self, x):
        return x * v.get()
""",
    "v.set(3)",
)


case_threading_local = _case(
    """
v = threading.local()
v.k = 2
class M(nn.Module):
    def forward(self, x):
        return x * v.k
""",
    "v.k=3",
)


case_deque = _case(
    """
v = collections.deque([2])
class M(nn.Module):
    def forward(self, x):
        return x * v[0]
""",
    "v[0]=3",
)


case_c_iterator = _case(
    """
v = itertools.count()
class M(nn.Module):
    def forward(self, x):
        for i in v:
            return x * (i // 9)
""",
    "pass",
)


case_map_of_c = _case(
    """
q = [0] * 9 + [1] * 30
class M(nn.Module):
    def forward(self, x):
        return x * sum(map(q.pop, [0]))
""",
    "pass",
)


case_sorted_key_of_c = _case(
    """
q = {'a': 1, 'b': 2}
class M(nn.Module):
    def forward(self, x):
        return x * (max('ab', key=q.get) == 'a')
""",
    "q['a']=5",
)


case_lru_cache = _case(
    """
K = 2
@functools.lru_cache
def g():
    return K
class M(nn.Module):
    def forward(self, x):
        return x * g()
""",
    "K=3;g.cache_clear()",
)


case_slots = _case(
    """
class C:
    __slots__ = ('k',)
c = C()
c.k = 2
class M(nn.Module):
    def forward(self, x):
        return x * c.k
""",
    "c.k=3",
)


case_size_branch = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] < 7 else x * 3
""",
    "n=8",
)


case_size_range = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return sum((x[i] for i in range(x.shape[0])))
""",
    "n=8",
)


case_size_float = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * x.size(0) ** (-0.5)
""",
    "n=8",
)


case_size_size_numel = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x / x.shape.numel()
""",
    "n=8",
)


case_size_dict_key = _case(
    """
t = {4: 2, 8: 3}
class M(nn.Module):
    def forward(self, x):
        return x * t[x.shape[0]]
""",
    "n=8",
)


case_size_isinstance = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * isinstance(x.shape[0], int)
""",
    "n=8",
)


case_size_tensor = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * torch.tensor([x.shape[0]])
""",
    "n=8",
)


case_size_iterate = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return sum((v for v in x))
""",
    "n=8",
)


case_size_kept_in_state = _case(
    """
class M(nn.Module):
    def forward(self, x):
        self.last = x.shape[0]
        log['t'] = type(self.last).__name__
        return x * 2
log = {}
""",
    "n=8",
)


case_str_format_reads_an_attribute = _case(
    """
class C:
    pass
c = C()
c.k = 2
class M(nn.Module):
    def forward(self, x):
        return x * int('{0.k}'.format(c))
""",
    "c.k=3",
)


case_vars = _case(
    """
class C:
    pass
c = C()
c.k = 2
class M(nn.Module):
    def forward(self, x):
        return x * vars(c)['k']
""",
    "c.k=3",
)


case_abc_register = _case(
    """
import abc
class A(abc.ABC):
    pass
class C:
    pass
c = C()
class M(nn.Module):
    def forward(self, x):
        return x * isinstance(c, A)
""",
    "A.register(C)",
)


case_property = _case(
    """
class A:
    @property
    def k(self):
        return K
K = 2
c = A()
class M(nn.Module):
    def forward(self, x):
        return x * c.k
""",
    "K=3",
)


case_new_objects_class_attribute = _case(
    """
class A:
    k = 2
class M(nn.Module):
    def forward(self, x):
        return x * A().k
""",
    "A.k=3",
)


case_list_in_a_new_tuple = _case(
    """
q = [2]
class M(nn.Module):
    def forward(self, x):
        return x * ((q,) == ([2],))
""",
    "q[0]=3",
)


case_list_in_a_slice_of_an_old_list = _case(
    """
q = [[2]]
class M(nn.Module):
    def forward(self, x):
        return x * q[:][0][0]
""",
    "q[0][0]=3",
)


case_bound_c_method_kept = _case(
    """
d = {'a': 2}
g = d.get
class M(nn.Module):
    def forward(self, x):
        return x * g('a')
""",
    "d['a']=3",
)


case_old_generator = _case(
    """
g = (i // 9 for i in range(99))
class M(nn.Module):
    def forward(self, x):
        return x * next(g)
""",
    "pass",
)


case_weakref = _case(
    """
import weakref
class C:
    k = 2
c = C()
w = weakref.ref(c)
class M(nn.Module):
    def forward(self, x):
        return x * (w() is None)
""",
    "del c",
)


case_autocast_inside = _case(
    """
class M(nn.Module):
    def forward(self, x):
        with torch.autocast('cpu'):
            return (x[None] @ x[:, None] / 7).float()
""",
    "pass",
)


case_batch_norm_then_a_size_guard = _case(
    """
class M(nn.Module):
    def __init__(self):
        super().__init__()
        self.m = torch.zeros(1)
        self.v = torch.ones(1)
    def forward(self, x):
        torch.nn.functional.batch_norm(x[:, None], self.m, self.v, training=True)
        return self.m * (x.shape[0] > 6)
""",
    "n=8",
)


case_size_in_a_set = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * (x.shape[0] in {4, 5})
""",
    "n=8",
)


case_size_bit_length = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * x.shape[0].bit_length()
""",
    "n=8",
)


case_size_into_numpy = _case(
    """
class M(nn.Module):
    def forward(self, x):
        return x * float(np.sqrt(x.shape[0]))
""",
    "n=8",
)
