"""A party's key and certificate, as files. Only the certificate is ever given to anyone."""

import datetime
import hashlib
import os
import re
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from hushtorch.errors import ConfigError
from hushtorch.outputs import open_private, writing
from hushtorch.runtime.transport.names import COORDINATOR
from hushtorch.runtime.transport.tls import Identity, certify

DEFAULT_DAYS = 825
NOTICE_DAYS = 30
STUDY_FILE = "study.toml"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_MOST_BYTES = 1 << 16


def require_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name == COORDINATOR:
        raise ConfigError(
            f"{name!r} cannot name a party. Use up to 64 letters, digits and the signs _ . -, "
            f"starting with a letter or a digit, and not {COORDINATOR!r}."
        )


def make_keys(name: str, folder: Path, days: float = DEFAULT_DAYS) -> tuple[Path, Path]:
    require_name(name)
    key_file, certificate_file = folder / f"{name}.key", folder / f"{name}.crt"
    for path in (key_file, certificate_file):
        if os.path.lexists(path):
            raise ConfigError(
                f"{str(path)!r} exists, and is left as it is. For a new key, move {name}.key and "
                f"{name}.crt away first, and then give everyone the new certificate."
            )
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with writing(key_file):
        folder.mkdir(parents=True, exist_ok=True)
        with open(key_file, "xb", opener=open_private) as file:
            file.write(pem)
        certificate_file.write_text(ssl.DER_cert_to_PEM_cert(certify(key, name, days)))
    return key_file, certificate_file


def fingerprint(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()


def read_certificate(path: Path, name: str) -> bytes:
    """Returns the certificate in DER, after checking that it is intact and is for this name."""
    advice = f"Put the certificate of {name!r} there, as `hushtorch certs` made it."
    if path.with_name(STUDY_FILE).is_file():
        advice = (
            "First confirm the study's fingerprint, with `hushtorch status --cluster FILE`, or for "
            "a worker `hushtorch status --config FILE`."
        )
    content = _read(path, advice)
    try:
        is_pem = b"-----BEGIN" in content
        load = x509.load_pem_x509_certificate if is_pem else x509.load_der_x509_certificate
        certificate = load(content)
    except (ValueError, x509.InvalidVersion):
        what = "a private key" if b"PRIVATE KEY" in content else "no certificate"
        raise ConfigError(f"{str(path)!r} holds {what}: name the file {name}.crt") from None
    try:  # Damage would otherwise show only when that party called, and seem its fault.
        certificate.verify_directly_issued_by(certificate)
        names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        raise ConfigError(
            f"{str(path)!r} is damaged, or is not from `hushtorch certs`. Get it from {name!r} "
            "again."
        ) from None
    if (found := names[0].value if names else None) != name:
        raise ConfigError(
            f"{str(path)!r} is the certificate of {found!r}, not of {name!r}. Name that party's "
            "own file, or correct the name."
        )
    return certificate.public_bytes(serialization.Encoding.DER)


def why_invalid(certificate: bytes) -> str | None:
    parsed, now = x509.load_der_x509_certificate(certificate), datetime.datetime.now(datetime.UTC)
    if now > parsed.not_valid_after_utc:
        return f"expired on {parsed.not_valid_after_utc:%Y-%m-%d}"
    if now < parsed.not_valid_before_utc:
        return f"is not valid until {parsed.not_valid_before_utc:%Y-%m-%d}, by this clock"
    return None


def why_expiring(certificate: bytes) -> str | None:
    """When it expires, if that is soon. One that has expired is left to `why_invalid`."""
    end = x509.load_der_x509_certificate(certificate).not_valid_after_utc
    left = end - datetime.datetime.now(datetime.UTC)
    return f"expires on {end:%Y-%m-%d}" if 0 <= left.days < NOTICE_DAYS else None


def public_key(certificate: bytes) -> bytes:
    key = x509.load_der_x509_certificate(certificate).public_key()
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def read_key(path: Path, certificate: bytes, name: str) -> Identity:
    content = _read(path, f"Make it on this machine, with `hushtorch certs {name}`.")
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ConfigError(f"{str(path)!r} is not a key from `hushtorch certs`: name {name}.key")
    if key.public_key() != x509.load_der_x509_certificate(certificate).public_key():
        raise ConfigError(
            f"{str(path)!r} is not the key of the certificate of {name!r}. Name the two files "
            "that `hushtorch certs` made together."
        )
    return Identity(key, certificate)


def _read(path: Path, advice: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {str(path)!r}: {reason}. {advice}") from None
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):  # As PowerShell saves text.
        return content.decode("utf-16", "replace").encode()
    return content
