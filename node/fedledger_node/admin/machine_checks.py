"""The checks of `fedledger doctor` on the disk, the file permissions and the clock."""

import shlex
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedledger_node.schemas.monitoring import MAX_CLOCK_SKEW_SECONDS
from fedledger_registry.errors import FedledgerError
from fedledger_registry.http.client import HttpClient


@dataclass(frozen=True)
class Finding:
    """One result of a check. The field names are keys in the output of `doctor --json`."""

    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    remedy: str = ""


def check_disk(directory: Path, min_free_bytes: int) -> Iterator[Finding]:
    """Check that `directory` has `min_free_bytes` of free space and is writable."""
    free_bytes = shutil.disk_usage(directory).free
    detail = f"{free_bytes >> 20:,} MiB are free in {directory}."
    if free_bytes < min_free_bytes:
        remedy = f"Free space or grow the disk, to {min_free_bytes >> 20:,} MiB at least."
        yield Finding("disk", "failed", detail, remedy)
        return
    try:
        with tempfile.TemporaryFile(dir=directory, prefix=".") as file:
            file.write(b"probe")
    except OSError as error:
        remedy = "Check the mount, the quota and the directory's owner."
        yield Finding("disk", "failed", f"{directory} cannot be written: {error.strerror}.", remedy)
    else:
        yield Finding("disk", "ok", detail)


def check_permissions(secret_paths: Iterable[Path]) -> Iterator[Finding]:
    """Check that only the owner can access those of `secret_paths` that exist."""
    modes = {path: path.stat().st_mode for path in secret_paths if path.exists()}
    exposed = {path: mode for path, mode in modes.items() if mode & (stat.S_IRWXO | stat.S_IRWXG)}
    for path, mode in exposed.items():
        remedy = f"Run: chmod go= {shlex.quote(str(path))}"
        if mode & stat.S_IRWXO:
            yield Finding("permissions", "failed", f"{path} is open to every user.", remedy)
        else:
            yield Finding("permissions", "warning", f"{path} is open to its group.", remedy)
    if not exposed:
        yield Finding("permissions", "ok", "Only the owner can access the directory and secrets.")


def check_clock(services: Iterable[HttpClient], block_time: int | None) -> Iterator[Finding]:
    """Compare the local clock with those of `services`, and with the newest `block_time`.

    The deadlines of rounds and the validity of statements depend on the clock.
    """
    skews = {
        f"the {service.name}'s": skew
        for service in services
        if (skew := _measure_skew(service)) is not None
    }
    # An idle chain's newest block can be old, so it can only show that this clock is behind.
    if block_time and block_time > time.time() + MAX_CLOCK_SKEW_SECONDS:
        skews["the newest block's"] = time.time() - block_time
    for reference, skew in skews.items():
        if abs(skew) > MAX_CLOCK_SKEW_SECONDS:
            direction = "ahead of" if skew > 0 else "behind"
            detail = f"This clock is {abs(skew):,.0f} seconds {direction} {reference}."
            yield Finding("clock", "failed", detail, "Synchronize both clocks with NTP.")
        else:
            yield Finding("clock", "ok", f"This clock agrees with {reference}.")
    if not skews:
        yield Finding("clock", "skipped", "Neither the chain nor the hub reported its time.")


def _measure_skew(service: HttpClient) -> float | None:
    """Return the smallest skew that is consistent with the `Date` header of any response."""
    with suppress(FedledgerError):  # An error response has the header too.
        service.request("HEAD")
    return service.get_clock_offset()
