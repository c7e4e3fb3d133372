"""A server's secrets: its token, its key and its certificate. They are in one private file."""

import contextlib
import datetime
import hashlib
import os
import re
import secrets
import ssl
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ruda_fusion.remote.ticket import TOKEN_BYTES

FILE_NAME = "secrets.pem"


class ServerIdentity:
    """The secrets in a folder, which are made if there are none. Raises `ValueError` if unfit."""

    def __init__(self, folder: Path, renew: bool = False) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / FILE_NAME
        if renew:
            path.unlink(missing_ok=True)
        if not path.exists():
            _create(path)
        status = path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise ValueError(
                f"others have access to {path}. Replace it with --new-ticket, or if nobody has "
                "read it, `chmod 600` it"
            )
        text = path.read_bytes()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            (token,) = re.findall(rb"^token: ([0-9a-f]{%d})$" % (2 * TOKEN_BYTES), text, re.M)
            self.fingerprint = x509.load_pem_x509_certificate(text).fingerprint(hashes.SHA256())
            self.context.load_cert_chain(path)
        except (ValueError, ssl.SSLError):
            raise ValueError(f"{path} is damaged; replace it with --new-ticket") from None
        self.token = bytes.fromhex(token.decode())

    @property
    def token_name(self) -> str:
        """A name for what belongs to the token, which tells nothing of it."""
        return hashlib.sha256(self.token).hexdigest()[:16]


def _create(path: Path) -> None:
    """The file appears whole, and of two servers that start at once, one makes it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ruda-fusion")])
    # A client compares the certificate with its ticket's hash, and looks at nothing in it.
    period = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *period
    )
    pem = serialization.Encoding.PEM
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(f"token: {secrets.token_hex(TOKEN_BYTES)}\n".encode())
        file.write(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        file.write(builder.sign(key, hashes.SHA256()).public_bytes(pem))
        file.flush()
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
