"""What a replay leaves behind is what the call would: objects, aliases, versions and errors."""

import collections
import contextvars
import gc
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

from tests.compare import compare
from tests.replay import CALLS


def test_results_share_what_eager_shares(capture, randn):
    state = types.SimpleNamespace(buffer=randn(4), names=["a"])

    def fn(x):
        y, cycle = x * 2, []
        cycle.append(cycle)
        state.last = y
        return y, y[1:], y.detach(), x[::2], state.buffer, state.names, cycle

    step = capture(fn)
    for _ in range(CALLS):
        y, view, detached, part, buffer, names, cycle = step(x := randn(4))
        compare(y, x * 2)
        assert state.last is y and view._base is y and part._base is x and detached._base is None
        assert buffer is state.buffer and names is state.names and cycle[0] is cycle
        detached.add_(1), part.add_(1)
        assert (y._version, view._version, x._version) == (1, 1, 1)
    assert step.stats.replays == CALLS - 2


def test_each_write_counts_as_a_version(capture, randn):
    step = capture(lambda x, y: (x.add_(1).mul_(2), y.data.neg_())[0])
    for _ in range(CALLS):
        step(x := randn(3), y := randn(3))
        assert (x._version, y._version) == (2, 0)
    assert step.stats.replays == CALLS - 2


@pytest.mark.parametrize("viewed", [0, 1])
def test_a_view_shares_the_version_of_the_alias_that_it_views(capture, randn, viewed):
    step = capture(lambda *aliases: (aliases[0] + aliases[1], aliases[viewed][1:]))
    for alias_of in [lambda x: x[:]] * CALLS + [lambda x: x.data] * CALLS:
        aliases = (x := randn(3)), alias_of(x)
        view = step(*aliases)[1]
        aliases[viewed].add_(1)
        assert view._version == 1
    assert step.stats.replays > CALLS - 2


def test_writes_keep_their_order(capture, randn):
    def fn(x, table):
        table["new"] = x + 1
        table["a"] = table.pop("a")
        table["b"] = 2

    step = capture(fn)
    for kind in (dict, collections.OrderedDict):
        for _ in range(CALLS):
            got, want, x = kind(a=0, b=1), kind(a=0, b=1), randn(2)
            step(x, got), fn(x, want)
            compare(got, want)
    assert step.stats.replays == 2 * CALLS - 3


def test_warnings_and_context_variables(capture, randn):
    variable = contextvars.ContextVar("variable")

    def fn(x):
        warnings.warn("careful", stacklevel=1)
        variable.set(x + 1)

    step = capture(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(CALLS):
            contextvars.Context().run(lambda x: (step(x), compare(variable.get(), x + 1)), randn(2))
    assert [(str(own.message), own.filename) for own in caught] == [("careful", __file__)] * CALLS
    assert step.stats.replays == CALLS - 2
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        contextvars.Context().run(step, randn(2))


def test_an_error_comes_after_eagers_effects_and_before_the_rest(capture, randn, device):
    log, before, after = [], torch.zeros((), device=device), torch.zeros((), device=device)

    def fn(x):
        log.append("before"), before.add_(1)
        factor = torch.linalg.cholesky(x)
        log.append("after"), after.add_(1)
        return factor

    step, eye = capture(fn), torch.eye(2, device=device)
    for _ in range(4):
        compare(step(eye), torch.linalg.cholesky(eye))
    with pytest.raises(torch.linalg.LinAlgError):
        step(-eye)
    assert log == ["before", "after"] * 4 + ["before"]
    assert (before, after, step.stats.replays) == (5, 4, 2)


@pytest.mark.usefixtures("without_gc")
def test_guards_hold_nothing_alive(capture, randn, device):
    class Request:
        def __init__(self):
            self.x, self.net = randn(4), nn.Linear(4, 4).to(device).requires_grad_(False)
            self.finish = lambda y: y + 1

    step, references = capture(lambda request: request.finish(request.net(request.x))), []
    for _ in range(CALLS):
        compare(result := step(request := Request()), request.net(request.x) + 1)
        parts = request, request.x, request.net, request.finish, request.x.untyped_storage(), result
        references += map(weakref.ref, parts)
    del request, parts, result
    assert [reference() for reference in references] == [None] * len(references)
    assert step.stats.replays == CALLS - 2
    kind = weakref.ref(Request)
    del Request
    gc.collect()
    assert kind() is None
