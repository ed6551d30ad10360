"""Store the operator page's password in the state directory as a salted scrypt hash."""

import hashlib
import hmac
import secrets
import unicodedata
from pathlib import Path

from spudsort.errors import InputError
from spudsort.files import sync_directory, translate_write_errors, write_file_atomically
from spudsort.state_directory import PASSWORD_FILE_NAME, require_readable_directory

MIN_PASSWORD_LENGTH = 8
MAX_PASSWORD_LENGTH = 200
HASH_SCHEME = "scrypt"


def set_password(state_directory: Path, password: str) -> None:
    """Store the hash of `password`. A running daemon applies it immediately, which invalidates every session."""
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH or not password.isprintable():
        raise InputError(
            f"A password needs {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} printable characters. Choose another."
        )
    require_readable_directory(state_directory)
    password_hash = _hash_password(password, secrets.token_hex(16))
    with translate_write_errors(state_directory / PASSWORD_FILE_NAME):
        write_file_atomically(
            state_directory / PASSWORD_FILE_NAME, password_hash + "\n", mode=0o640, inherit_owner=True
        )


def remove_password(state_directory: Path) -> None:
    require_readable_directory(state_directory)
    with translate_write_errors(state_directory / PASSWORD_FILE_NAME):
        (state_directory / PASSWORD_FILE_NAME).unlink(missing_ok=True)
        sync_directory(state_directory)


def read_password_hash(state_directory: Path) -> str | None:
    """Return the stored hash, or None if no password is set. An unreadable file gives "", which matches nothing."""
    try:
        return (state_directory / PASSWORD_FILE_NAME).read_text("ascii").strip()
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        return ""


def is_valid_hash(password_hash: str) -> bool:
    return [len(field) for field in password_hash.split(":")] == [len(HASH_SCHEME), 32, 128]


def verify_password(password: str, password_hash: str) -> bool:
    return is_valid_hash(password_hash) and hmac.compare_digest(
        _hash_password(password, password_hash.split(":")[1]), password_hash
    )


def _hash_password(password: str, salt: str) -> str:
    normalized_password = unicodedata.normalize("NFKC", password).encode()  # keyboards compose accents differently
    return f"{HASH_SCHEME}:{salt}:{hashlib.scrypt(normalized_password, salt=salt.encode(), n=2**14, r=8, p=5).hex()}"
