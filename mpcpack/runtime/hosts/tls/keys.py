"""A host's private key, and the self-signed certificate by which the others know it.

Files are read here alone. The ssl module gets what this reader made of them.
"""

import os
import secrets
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

from mpcpack.packing.files import create_file

_LIFETIME = timedelta(days=5 * 365)
_CLOCK_SKEW = timedelta(days=1)
_FOR_EVER = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_BOTH_ENDS = {x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH}
_AGAIN = "its owner must run `mpcpack keygen` again"


def generate(name: str) -> tuple[Path, Path]:
    """Writes NAME.key and NAME.crt, neither of which may exist, and returns their paths."""
    if os.path.basename(name) in ("", ".", ".."):
        raise ValueError(f"{name!r} is no name for a key. Give one such as alice, or keys/alice.")
    key_path, certificate_path = Path(f"{name}.key"), Path(f"{name}.crt")
    if not key_path.parent.is_dir():
        raise ValueError(f"There is no folder {key_path.parent} to write the key to.")
    for path in (key_path, certificate_path):
        if os.path.lexists(path):
            raise FileExistsError(
                f"{path} already exists, and is never overwritten. Choose another name."
            )
    key = ec.generate_private_key(ec.SECP256R1())
    public = certify(key, datetime.now(UTC) - _CLOCK_SKEW)
    with create_file(key_path, 0o600) as key_file, create_file(certificate_path) as public_file:
        key_file.write(_pem(key))
        public_file.write(public)
    return key_path, certificate_path


def certify(key: ec.EllipticCurvePrivateKey, start: datetime) -> bytes:
    builder = _builder(key, x509.random_serial_number(), start, start + _LIFETIME)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def from_seed(seed: bytes) -> tuple[bytes, bytes]:
    """A key and its certificate, the same on every host: Ed25519 signs without randomness."""
    key = ed25519.Ed25519PrivateKey.from_private_bytes(seed)
    serial = int.from_bytes(key.public_key().public_bytes_raw()[:16])
    certificate = _builder(key, serial, *_FOR_EVER).sign(key, None)
    return _pem(key), certificate.public_bytes(serialization.Encoding.DER)


def _builder(
    key: ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey,
    serial: int,
    start: datetime,
    end: datetime,
) -> x509.CertificateBuilder:
    # Whoever connects sees the certificate, so it has no name in it but a random one.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{serial:x}")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, start, end)
    return builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)


def _pem(key: PrivateKeyTypes, password: bytes | None = None) -> bytes:
    lock: serialization.KeySerializationEncryption = serialization.NoEncryption()
    if password:
        lock = serialization.BestAvailableEncryption(password)
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)


def present(context: ssl.SSLContext, key: bytes, certificate: bytes) -> None:
    """ssl loads only files, so the key passes through one, under a password that is used once."""
    password = secrets.token_hex(32).encode()
    with tempfile.NamedTemporaryFile() as file:
        file.write(ssl.DER_cert_to_PEM_cert(certificate).encode() + _pem(_load(key), password))
        file.flush()
        context.load_cert_chain(file.name, password=password)


def _load(key: bytes) -> PrivateKeyTypes:
    return serialization.load_pem_private_key(key, None)


def read_certificate(path: Path) -> bytes:
    """The certificate in a PEM file, as DER."""
    content = _read(path, "certificate")
    if b"PRIVATE KEY" in content:
        raise ValueError(f"{path} holds a private key, which stays with its owner. Name the .crt.")
    try:
        return x509.load_pem_x509_certificate(content).public_bytes(serialization.Encoding.DER)
    except ValueError:
        raise ValueError(
            f"{path} is not a certificate as `mpcpack keygen` writes it. Ask for it again."
        ) from None


def read_key(path: Path) -> tuple[bytes, PublicKeyTypes]:
    """The private key in a PEM file, and its public half."""
    content = _read(path, "key")
    try:
        key = _load(content)
        return _pem(key), key.public_key()
    except TypeError:
        raise ValueError(f"{path} needs a passphrase, which mpcpack cannot ask for.") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError(
            f"{path} is not a private key. Pass the .key file that `mpcpack keygen` wrote."
        ) from None


def _read(path: Path, kind: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the {kind} {path}: {error.strerror}.") from None


def public_key(certificate: bytes) -> PublicKeyTypes:
    return x509.load_der_x509_certificate(certificate).public_key()


def fingerprint(certificate: bytes) -> str:
    return x509.load_der_x509_certificate(certificate).fingerprint(hashes.SHA256()).hex()


def unfit(certificate: bytes) -> str | None:
    """Says so if TLS would not take the certificate today, at either end of a link."""
    parsed, now = x509.load_der_x509_certificate(certificate), datetime.now(UTC)
    check_clock = f"Check this host's clock; if it is right, {_AGAIN}"
    if now > parsed.not_valid_after_utc:
        return f"expired on {parsed.not_valid_after_utc:%Y-%m-%d}. {check_clock}"
    if now < parsed.not_valid_before_utc:
        return (
            f"is not valid before {parsed.not_valid_before_utc:%Y-%m-%d %H:%M} UTC. {check_clock}"
        )
    for uses in (extension.value for extension in parsed.extensions):
        if isinstance(uses, x509.ExtendedKeyUsage) and not set(uses) >= _BOTH_ENDS:
            return (
                "is not for both server and client use, as its extended key usage says. Every host "
                f"both calls and answers, so {_AGAIN}"
            )
    return None
