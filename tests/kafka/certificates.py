"""A certificate authority for the tests, and a broker certificate that it signs."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def _make_x509_name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _sign_certificate(subject, key, authority_key, extension):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        _make_x509_name("authority"),
        _make_x509_name(subject),
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=1),
    )
    return builder.add_extension(extension, critical=False).sign(authority_key, hashes.SHA256())


def write_certificates(directory):
    """Return the paths of two new PEM files: the CA's certificate, and the broker's key and certificate."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority_certificate = _sign_certificate(
        "authority", authority_key, authority_key, x509.BasicConstraints(True, None)
    )
    loopback_extension = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    broker_certificate = _sign_certificate("broker", key, authority_key, loopback_extension)
    private_key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "authority.pem").write_bytes(authority_certificate.public_bytes(_PEM))
    (directory / "broker.pem").write_bytes(private_key_pem + broker_certificate.public_bytes(_PEM))
    return directory / "authority.pem", directory / "broker.pem"
