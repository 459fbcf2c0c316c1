"""A host's private key, and the self-signed certificate by which the others know it."""

import os
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from mpcpack.packing.files import create_file

_LIFETIME = timedelta(days=5 * 365)
_CLOCK_SKEW = timedelta(days=1)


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
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = certify(key, datetime.now(UTC) - _CLOCK_SKEW)
    with create_file(key_path, 0o600) as key_file, create_file(certificate_path) as public_file:
        key_file.write(private)
        public_file.write(public)
    return key_path, certificate_path


def certify(key: ec.EllipticCurvePrivateKey, start: datetime) -> bytes:
    # Whoever connects sees the certificate, so it has no name in it but a random one.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, secrets.token_hex(16))])
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + _LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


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


def read_key(path: Path) -> PublicKeyTypes:
    """The public half of the private key in a PEM file."""
    content = _read(path, "key")
    try:
        return serialization.load_pem_private_key(content, None).public_key()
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


def out_of_date(certificate: bytes) -> str | None:
    """Says so if the certificate does not hold today."""
    parsed, now = x509.load_der_x509_certificate(certificate), datetime.now(UTC)
    if now > parsed.not_valid_after_utc:
        return f"expired on {parsed.not_valid_after_utc:%Y-%m-%d}"
    if now < parsed.not_valid_before_utc:
        return f"is not valid before {parsed.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
    return None
