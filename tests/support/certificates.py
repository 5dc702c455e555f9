"""Certificates for servers on loopback."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def self_signed(folder):
    """Writes a new pair, and returns the api's settings for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=dunnage")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "tls.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
    return {"certFile": str(folder / "tls.crt"), "keyFile": str(folder / "tls.key")}


class Issued:
    """A certificate and its key in PEM. With no `issuer` it signs itself. A server's has `hosts`."""

    def __init__(self, name, issuer=None, *, authority=False, hosts=()):
        self._key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        self._name, issuer = x509.Name.from_rfc4514_string(f"CN={name}"), issuer or self
        builder = (
            x509.CertificateBuilder(
                issuer._name, self._name, self._key.public_key(), x509.random_serial_number()
            )
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(authority, None), critical=True)
        )
        if hosts:
            names = [
                x509.IPAddress(ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
                for host in hosts
            ]
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        self.certificate = builder.sign(issuer._key, hashes.SHA256()).public_bytes(pem).decode()
        self.key = self._key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode()
