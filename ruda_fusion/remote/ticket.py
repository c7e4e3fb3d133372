"""A ticket: all that a client needs to reach a server, to trust it and to be let in."""

import base64
import re
from dataclasses import dataclass, field

FINGERPRINT_BYTES, TOKEN_BYTES = 32, 22
_FORM = re.compile(r"ruda://([\w.-]+|\[[\w:.%]+\]):(\d{1,5})/([\w-]{72})", re.ASCII)


@dataclass(frozen=True)
class Ticket:
    """The text is `ruda://HOST:PORT/SECRET`, so that a user of a tunnel can change the address."""

    host: str
    port: int
    # The SHA-256 of the server's certificate.
    fingerprint: bytes = field(repr=False)
    token: bytes = field(repr=False)

    @staticmethod
    def parse(text: str) -> "Ticket":
        """No error repeats the text, which may be a real ticket with one character missing."""
        found = _FORM.fullmatch(text.strip())
        if not found or not 0 < int(found[2]) < 2**16:
            raise ValueError(
                "this is no ticket. Pass the whole first line that `ruda-fusion serve` prints, "
                "which is ruda://HOST:PORT/ and 72 more characters"
            )
        secret = base64.urlsafe_b64decode(found[3])
        parts = secret[:FINGERPRINT_BYTES], secret[FINGERPRINT_BYTES:]
        return Ticket(found[1].strip("[]"), int(found[2]), *parts)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authorization(self) -> str:
        return f"Bearer {self.token.hex()}"

    def reveal(self) -> str:
        secret = base64.urlsafe_b64encode(self.fingerprint + self.token).decode()
        return f"ruda://{self.address}/{secret}"
