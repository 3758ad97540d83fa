"""The backup format: a header line, a salt, and a tar stream encrypted with Cobblestone-256."""

import io
import re
import secrets
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fedledger_registry.errors import IntegrityError, InvalidInputError, NewerFormatError
from fedledger_registry.identity.keystore import MIN_PASSWORD_LENGTH

CHUNK_BYTES = 1 << 20
_HEADER = b"fedledger backup 1\n"
_SALT_BYTES = 32


@contextmanager
def write_archive(file: BinaryIO, password: str) -> Iterator[tarfile.TarFile]:
    """Yield a tar stream that is encrypted into `file`.

    If the block raises, the final authentication tag is not written, so a reader rejects the file.

    Raises:
        InvalidInputError: `password` is too short.
    """
    if len(password) < MIN_PASSWORD_LENGTH:
        raise InvalidInputError(
            f"A backup's password needs {MIN_PASSWORD_LENGTH} characters or more."
        )
    salt = secrets.token_bytes(_SALT_BYTES)
    cipher = Cobblestone256Encryptor(_derive_key(password, salt), _HEADER)
    file.write(_HEADER + salt)
    with tarfile.open(fileobj=_EncryptingWriter(file, cipher), mode="w|") as tar:
        yield tar
    file.write(cipher.finalize())


@contextmanager
def read_archive(file: BinaryIO, password: str) -> Iterator[tarfile.TarFile]:
    """Yield the tar stream that is decrypted from `file`.

    Each byte is authenticated before it is returned. Truncation is detected when the block ends.

    Raises:
        NewerFormatError: A later release wrote the backup.
        InvalidInputError: `file` is not a backup.
        IntegrityError: `password` is wrong, or the file is corrupt or truncated.
    """
    header = file.readline(64)
    if header != _HEADER:
        if match := re.fullmatch(rb"fedledger backup (\d+)\n", header):
            raise NewerFormatError("The backup", int(match[1]), 1)
        raise InvalidInputError("The file is not a Fedledger backup.")
    cipher = Cobblestone256Decryptor(_derive_key(password, file.read(_SALT_BYTES)), _HEADER)
    reader = _DecryptingReader(file, cipher)
    try:
        with tarfile.open(fileobj=reader, mode="r|") as tar:
            yield tar
        while reader.read(CHUNK_BYTES):  # Reading to the end verifies the final tag.
            pass
    except InvalidTag, tarfile.TarError:
        raise IntegrityError(
            "The backup cannot be decrypted: the password is wrong, or the file is corrupt or "
            "truncated.",
            "Check the password, or use another backup.",
        ) from None


def _derive_key(password: str, salt: bytes) -> bytes:
    return Scrypt(salt, 32, n=2**17, r=8, p=1).derive(password.encode())


class _EncryptingWriter(io.RawIOBase):
    def __init__(self, file: BinaryIO, cipher: Cobblestone256Encryptor) -> None:
        self._file = file
        self._cipher = cipher

    def write(self, plaintext: Any) -> int:
        self._file.write(self._cipher.update(plaintext))
        return len(plaintext)


class _DecryptingReader(io.RawIOBase):
    def __init__(self, file: BinaryIO, cipher: Cobblestone256Decryptor) -> None:
        self._file = file
        self._cipher = cipher
        self._plaintext = io.BytesIO()
        self._is_at_end = False

    def readinto(self, buffer: Any) -> int:
        while not (byte_count := self._plaintext.readinto(buffer)) and not self._is_at_end:
            ciphertext = self._file.read(CHUNK_BYTES)
            self._is_at_end = not ciphertext
            plaintext = self._cipher.update(ciphertext) if ciphertext else self._cipher.finalize()
            self._plaintext = io.BytesIO(plaintext)
        return byte_count
