"""Throwaway keys, so that other users of the machine cannot enter the sandbox."""

import shutil
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from gpuyard.certificates import Identity, alternative_names

_LIFE = timedelta(days=365)


class KeyPair(NamedTuple):
    """The PEM files of a certificate and of its private key."""

    certificate: Path
    key: Path


class Authority:
    """A certificate authority that writes what it issues into one directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._identity = _identity("gpuyard sandbox", "gpuyard")
        is_authority = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate = self._write("ca", self._identity, is_authority).certificate

    def issue(self, name: str, group: str = "gpuyard") -> KeyPair:
        """Issue a pair for a server on loopback, or for a client with this name and group."""
        return self._write(
            name, _identity(name, group), alternative_names("127.0.0.1", "localhost")
        )

    def issue_into(self, folder: Path, name: str) -> None:
        """Issue a server's pair, and fill a folder with it as a mounted TLS Secret would."""
        folder.mkdir(parents=True, exist_ok=True)
        files = *self.issue(name), self.certificate
        for file, copy in zip(files, ["tls.crt", "tls.key", "ca.crt"], strict=True):
            shutil.copy(file, folder / copy)

    def _write(self, file: str, subject: Identity, extension: x509.ExtensionType) -> KeyPair:
        pair = KeyPair(self._directory / f"{file}.crt", self._directory / f"{file}.key")
        pair.certificate.write_bytes(self._identity.sign(subject, extension, _LIFE))
        form = PrivateFormat.TraditionalOpenSSL
        pair.key.write_bytes(subject.key.private_bytes(Encoding.PEM, form, NoEncryption()))
        return pair


def _identity(common_name: str, organisation: str) -> Identity:
    parts = (NameOID.COMMON_NAME, common_name), (NameOID.ORGANIZATION_NAME, organisation)
    return Identity.generate(x509.Name([x509.NameAttribute(*part) for part in parts]))
