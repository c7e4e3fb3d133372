"""A large model's start puts off one full collection, and leaves the collector as it was."""

import gc
import inspect

import pytest
import torch
from torch import nn

import ruda_fusion
from ruda_fusion.engine import collector

pytestmark = pytest.mark.skipif(not gc.get_threshold()[2], reason="the collector is incremental")


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    gc.collect()
    monkeypatch.setattr(collector, "_has_put_off", False)
    thresholds, callbacks = gc.get_threshold(), gc.callbacks[:]
    yield
    gc.set_threshold(*thresholds)
    gc.callbacks[:] = callbacks


def start(layers):
    with ruda_fusion.fuse():
        nn.Sequential(*(nn.ReLU() for _ in range(layers)))(torch.ones(2))


def test_only_the_first_large_model_raises_the_threshold_and_only_for_a_while():
    usual = gc.get_threshold()
    start(10)
    assert gc.get_threshold() == usual
    start(200)
    gc.collect(1)
    assert gc.get_threshold()[:2] == usual[:2] and gc.get_threshold()[2] > usual[2]
    gc.collect()
    start(200)
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("own", [(5000,), (5000, 20, 7)])
def test_the_programs_own_thresholds_stay(own):
    usual = gc.get_threshold()
    start(200)
    gc.set_threshold(*own)
    gc.collect()
    assert gc.get_threshold() == own + usual[len(own) :]


def test_no_python_runs_in_a_collection_where_ctrl_c_would_be_lost():
    before = len(gc.callbacks)
    start(200)
    assert list(map(inspect.isbuiltin, gc.callbacks[before:])) == [True]
