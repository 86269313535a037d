"""Throwaway keys, so that other users of the machine cannot enter the sandbox."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_PEM = serialization.Encoding.PEM


class KeyPair(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("gpuyard sandbox", "gpuyard")
        is_authority = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate = self._sign("ca", self._name, self._key, is_authority).certificate

    def issue(self, name: str, group: str = "gpuyard") -> KeyPair:
        """Good for a server on loopback, and for a client with this name and group."""
        key = ec.generate_private_key(ec.SECP256R1())
        loopback = [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost")]
        return self._sign(name, _name(name, group), key, x509.SubjectAlternativeName(loopback))

    def _sign(
        self,
        file: str,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extension: x509.ExtensionType,
    ) -> KeyPair:
        now = datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder(self._name, subject, key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        pair = KeyPair(self._directory / f"{file}.crt", self._directory / f"{file}.key")
        pair.certificate.write_bytes(certificate.public_bytes(_PEM))
        form = serialization.PrivateFormat.TraditionalOpenSSL
        pair.key.write_bytes(key.private_bytes(_PEM, form, serialization.NoEncryption()))
        return pair


def _name(common_name: str, organisation: str) -> x509.Name:
    parts = (NameOID.COMMON_NAME, common_name), (NameOID.ORGANIZATION_NAME, organisation)
    return x509.Name([x509.NameAttribute(*part) for part in parts])
