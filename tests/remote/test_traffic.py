"""What crosses the wire: a trace once, weights once, and little else."""

import contextlib
import io
import itertools
import os
from unittest import mock

import pytest
import torch

import ruda_fusion
from ruda_fusion.remote import client as client_module
from ruda_fusion.remote import uploads
from ruda_fusion.remote.protocol import digest_of
from ruda_fusion.remote.store import ChunkStore
from tests.remote.harness import Counted, assert_close
from tests.tensors import models


def test_a_warm_token_is_one_round_trip_and_a_few_bytes(remote):
    model, prompt = models.Decoder(layers=3), torch.randint(50, (1, 4))
    want = [*itertools.islice(model.tokens(prompt), 12)]
    tokens = model.to(remote).tokens(prompt.to(remote))
    got = [*itertools.islice(tokens, 7)]
    with Counted() as counted:
        got += itertools.islice(tokens, 5)
    assert got == want
    assert (counted.round_trips, counted.traces_sent, counted.compiled_runs) == (5, 0, 5)
    assert counted.bytes_sent < 5 * 300


def test_a_compiled_trace_serves_only_the_numbers_that_it_is_right_for(remote):
    def program(device, rows, columns, power):
        x = torch.arange(400.0).to(device)[rows : rows + rows * columns].view(rows, columns)
        return (x.pow(power) + x[:1]).sum(0).cpu()

    cases = [(n, n + 1, 1.5 + n / 64) for n in range(3, 8)]
    cases += [(9, 4, 1.25), (1, 5, 1.25), (8, 9, 2.0), (0, 3, 1.5), (8, 9, -0.0), (9, 10, 1.75)]
    with Counted() as counted:
        assert_close(
            [program(remote, *own) for own in cases], [program("cpu", *own) for own in cases]
        )
    assert counted.compiled_runs >= 4


def test_old_traces_make_room_for_new_ones(client, server):
    x = torch.full((2,), 0.5, device=ruda_fusion.device(server.ticket))
    with mock.patch.object(client_module, "MAX_TRACES", 2), Counted() as counted:
        for op in (torch.neg, torch.exp, torch.neg, torch.sin, torch.exp):
            assert_close(op(x).cpu(), op(torch.full((2,), 0.5)))
    assert counted.traces_sent == 4


def test_a_second_run_does_not_send_its_weights(client, server):
    def run():
        torch.remote.close() if hasattr(torch, "remote") else None
        remote = ruda_fusion.device(server.ticket)
        with Counted() as counted:
            assert torch.equal(weights.to(remote).cpu(), weights)
        return round(counted.bytes_sent / 2**20)

    weights = torch.randn(3 * 2**18)
    assert (run(), run()) == (3, 0)
    weights[-1] = 0
    stored = digest_of(weights[: 2**18].numpy().data).hex()
    next((server.folder / "state").rglob(stored)).write_bytes(b"damaged")
    assert (run(), run()) == (2, 0)


def test_batches_are_neither_stored_nor_looked_up(remote, server):
    batch = torch.randn(2**15 + 3)
    with Counted() as counted:
        totals = [(batch + step // 2).to(remote).max().item() for step in range(4)]
    assert totals == [(batch + step // 2).max().item() for step in range(4)]
    assert counted.bytes_sent > 4 * batch.nbytes
    assert not [*(server.folder / "state").rglob(digest_of((batch + 1).numpy().data).hex())]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_upload_shows_its_progress_on_a_terminal(remote, is_terminal):
    torch.remote.synchronize()
    shown = type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    with (
        mock.patch.object(uploads, "PROGRESS_SECONDS", 0),
        contextlib.redirect_stderr(shown),
    ):
        torch.zeros(500_000).to(remote).sum().item()
    assert "uploading: 2.00MB" in shown.getvalue() if is_terminal else not shown.getvalue()


@pytest.mark.parametrize("sharers", [1, 4])
def test_the_store_is_bounded_and_keeps_what_came_first(tmp_path, sharers):
    def session(chunks):
        store = ChunkStore(tmp_path, 10_000, sharers)
        for chunk in chunks:
            store.get(digest_of(chunk)) or store.put(chunk)
            assert sum(own.stat().st_size for own in tmp_path.iterdir()) <= 10_000
        return [store.get(digest_of(chunk)) == chunk for chunk in chunks]

    weights, data, others = ([os.urandom(1100) for _ in range(count)] for count in (4, 20, 3))
    assert session(weights + data)[:9] == [True] * 8 + [sharers == 1]
    assert all(session(others))
    assert all(session(weights)) and all(
        ChunkStore(tmp_path, 0, 1).get(digest_of(own)) for own in weights
    )
