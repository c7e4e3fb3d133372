"""`ruda-fusion serve`: its ticket, its secrets, and whom it lets in."""

import base64
import contextlib
import dataclasses
import logging
import socket
import stat

import psutil
import pytest
import torch

import ruda_fusion
from benchmarks.network import Served
from ruda_fusion import cli
from ruda_fusion.remote import protocol
from ruda_fusion.remote.connection import Refused
from ruda_fusion.remote.identity import FILE_NAME, ServerIdentity
from ruda_fusion.remote.link import Link
from ruda_fusion.remote.ticket import Ticket
from tests.remote.harness import MAX_CLIENTS
from tests.remote.raw import RawClient
from tests.tensors import models


def assert_no_secret(text, ticket):
    parsed = Ticket.parse(ticket)
    forms = (
        ticket[-20:],
        parsed.token.hex(),
        repr(parsed.token),
        base64.b64encode(parsed.token).decode(),
    )
    assert not [own for own in forms if own in text]


def test_it_listens_on_loopback_only(server):
    listening = [own for own in psutil.Process(server.pid).net_connections() if not own.raddr]
    assert [tuple(own.laddr) for own in listening] == [
        ("127.0.0.1", Ticket.parse(server.ticket).port)
    ]


def test_secrets_are_in_private_files_and_nowhere_else(server, caplog):
    with caplog.at_level(logging.DEBUG):
        link = Link(Ticket.parse(server.ticket))
        link.close()
    assert_no_secret(f"{server.log} {caplog.text} {vars(link)} {link.ticket}", server.ticket)
    assert "has come from 127.0.0.1" in server.log
    paths = [server.folder / "state", *(server.folder / "state").rglob("*")]
    assert len(paths) > 2
    assert not [own for own in paths if stat.S_IMODE(own.stat().st_mode) & 0o077]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"token": bytes(22)}, "does not know this token"),
        ({"fingerprint": bytes(32)}, "another certificate"),
    ],
)
def test_a_wrong_ticket_is_refused(server, change, complaint):
    wrong = dataclasses.replace(Ticket.parse(server.ticket), **change).reveal()
    with pytest.raises(ConnectionError, match=complaint) as raised:
        Link(Ticket.parse(wrong))
    assert_no_secret(f"{raised.value} {server.log}", server.ticket)


def test_other_versions_are_refused(server, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 0)
    with pytest.raises(ConnectionError, match=r"has .*protocol 2.* this client has .*protocol 0"):
        Link(Ticket.parse(server.ticket))


def test_a_web_page_is_refused(server):
    with pytest.raises(Refused, match="web pages"):
        RawClient(server.ticket, Origin="http://localhost")


def test_there_is_no_way_in_without_tls(server):
    with socket.create_connection(("127.0.0.1", Ticket.parse(server.ticket).port), 10) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert b"HTTP" not in plain.recv(100)


def test_a_full_server_refuses_until_a_client_leaves(client, server):
    with contextlib.ExitStack() as clients, pytest.raises(Refused, match="--max-clients is 3"):
        for _ in range(MAX_CLIENTS + 1):
            clients.enter_context(RawClient(server.ticket))
    assert torch.ones(2, device=ruda_fusion.device(f" {server.ticket}\r\n")).sum() == 2


def test_a_process_has_one_device(remote, server):
    assert ruda_fusion.device(server.ticket) == remote
    with pytest.raises(RuntimeError, match="room for one such device"):
        ruda_fusion.device(server.ticket.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize("host", ["gpu-1.example", "::1"])
def test_a_ticket_survives_its_text(host):
    ticket = Ticket(host, 7, bytes(range(32)), b"\xff" * 22)
    assert Ticket.parse(ticket.reveal()) == ticket
    for text in (ticket.reveal()[:-1], ticket.reveal().replace(":7/", ":70000/"), "cuda"):
        with pytest.raises(ValueError, match="this is no ticket") as raised:
            ruda_fusion.device(text)
        assert_no_secret(str(raised.value), ticket.reveal())


@pytest.mark.parametrize("name", ["cuda", "webgpu", "WGPU", ""])
def test_an_unknown_name_is_told_of_both_devices(name):
    with pytest.raises(ValueError, match=r"'wgpu'.*`ruda-fusion serve`.*torch\.device"):
        ruda_fusion.device(name)


def test_secrets_last_until_they_are_renewed(tmp_path):
    first, again, new = (ServerIdentity(tmp_path, renew) for renew in (False, False, True))
    assert (first.token, first.fingerprint) == (again.token, again.fingerprint)
    assert first.token != new.token
    assert first.fingerprint != new.fingerprint
    (tmp_path / FILE_NAME).chmod(0o640)
    with pytest.raises(ValueError, match="others have access"):
        ServerIdentity(tmp_path)
    (tmp_path / FILE_NAME).chmod(0o600)
    (tmp_path / FILE_NAME).write_text("token: 12")
    with pytest.raises(ValueError, match="damaged"):
        ServerIdentity(tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--port 70000", "from 0 to 65535"),
        ("--memory lots", "a size like"),
        ("--max-clients 0", "from 1 to"),
        ("--port {port}", "Address already in use"),
    ],
)
def test_a_bad_option_is_one_line(options, complaint, server, tmp_path, capsys):
    options = options.format(port=Ticket.parse(server.ticket).port).split()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "--state", str(tmp_path), *options])
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert complaint in error


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("device", "complaint"), [("cuda:99", "no device cuda:99"), ("gpu", "not a device")]
)
def test_no_ticket_is_printed_for_a_device_that_is_not_there(device, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        Served(tmp_path, device=device)


@pytest.mark.exhaustive
def test_the_default_device_serves_one_client_after_another(client, tmp_path):
    """That is the GPU, if there is one. Either way its workers are spawned, and not forked."""
    with Served(tmp_path, device=None) as served:
        for _ in range(2):
            remote = ruda_fusion.device(served.ticket)
            model, ids = models.Decoder(), torch.randint(50, (2, 6))
            want, optimizer = model.loss(ids).item(), torch.optim.SGD(model.parameters(), lr=0)
            got = models.losses(
                model.to(remote), optimizer, lambda m, _, x=ids, d=remote: m.loss(x.to(d)), 4
            )
            assert got == pytest.approx([want] * 4, rel=1e-4)
            assert torch.remote.stats().compiled_runs
            torch.remote.close()
    assert served.process.returncode == 0
