"""A client that sends whatever it is told to, to the tests' own server."""

import secrets
import time

from ruda_fusion.remote import protocol
from ruda_fusion.remote.connection import Connection
from ruda_fusion.remote.ticket import Ticket


class RawClient:
    """A session that goes on after a refusal, as no real client does."""

    def __init__(self, ticket, **headers):
        self.headers = {
            protocol.VERSIONS_HEADER: protocol.versions(),
            protocol.SESSION_HEADER: secrets.token_hex(16),
        }
        self.connection = Connection(Ticket.parse(ticket), self.headers | headers, timeout=10)
        self.number, self._replies = 0, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def ask(self, *commands, data=b""):
        """The document and the bytes of the reply to these commands."""
        return self.exchange(protocol.pack(self.number, commands, [data]))

    def exchange(self, message):
        self.send(message)
        return self.receive()

    def send(self, message):
        self.connection.send(message)
        self.number += 1

    def receive(self, seconds=30):
        deadline = time.monotonic() + seconds
        while not self._replies:
            assert time.monotonic() < deadline, "no reply"
            self._replies += self.connection.receive(wait=True)
        document, data = protocol.unpack(self._replies.pop(0))
        return document, bytes(data)
