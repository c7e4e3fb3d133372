"""Tests that run in a child process.

To register a device changes PyTorch for good. So a fixture for such a device returns an `InChild`,
and a test that asks for it runs in a process that all tests of that device share. The test's other
arguments must be picklable.
"""

import importlib
import multiprocessing
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import pytest
import torch

_children = {}


class InChild(NamedTuple):
    """Stands for the value of `with opened(argument)`, in the child for this type of device."""

    device_type: str
    opened: Callable
    argument: object


def pytest_sessionfinish():
    while _children:
        _children.popitem()[1].shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    fixture = next((name for name, own in arguments.items() if isinstance(own, InChild)), None)
    if fixture is None:
        return None
    key = arguments[fixture].device_type
    if key not in _children:
        _children[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    where = pyfuncitem.module.__name__, pyfuncitem.originalname
    try:
        outcome, text = _children[key].submit(_run, *where, fixture, arguments).result()
    except BrokenProcessPool:
        del _children[key]
        raise
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


def _run(module, name, fixture, arguments):
    try:
        with arguments[fixture].opened(arguments[fixture].argument) as value:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(**arguments | {fixture: value})
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException as error:
        # No assertion is rewritten here, so the last frame's variables stand in for that.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return "failed", f"{traceback.format_exc()}{frame.f_locals!r:.2000}"
    return "passed", ""
