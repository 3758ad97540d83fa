"""Locating and downloading Anvil. PATH contains only scripts that these tests write."""

import base64
import hashlib
import io
import os
import platform
import shutil
import tarfile

import pytest

from fedledger_deploy.chain import anvil
from fedledger_deploy.chain.anvil import ANVIL_VERSION, Anvil, find_anvil
from fedledger_registry.errors import IntegrityError, NotFoundError, UnavailableError

CP_PATH = shutil.which("cp")
EXECUTABLE_CONTENT = b"the executable"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDLEDGER_ANVIL", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    return tmp_path / "fedledger"


def write_script(path, body=""):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def package(tmp_path):
    """The package that a fake `npm` delivers. The fake logs its arguments to the file `calls`."""
    path = tmp_path / "package.tgz"
    entry = tarfile.TarInfo("package/bin/anvil")
    entry.size = len(EXECUTABLE_CONTENT)
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(entry, io.BytesIO(EXECUTABLE_CONTENT))
    write_script(tmp_path / "npm", f'echo "$@" >> "{tmp_path}/calls"; {CP_PATH} "{path}" .')
    return path


def test_environment_variable_takes_precedence_over_path(tmp_path, monkeypatch):
    installed_path = write_script(tmp_path / "anvil")
    configured_path = write_script(tmp_path / "custom")
    assert find_anvil() == installed_path
    monkeypatch.setenv("FEDLEDGER_ANVIL", str(configured_path))
    assert find_anvil() == configured_path


def test_non_executable_in_environment_variable_is_rejected(package, monkeypatch):
    monkeypatch.setenv("FEDLEDGER_ANVIL", str(package))
    with pytest.raises(NotFoundError, match=r"package\.tgz, which is not an executable"):
        find_anvil()


def test_pinned_package_is_downloaded_once_without_running_scripts(
    package, cache_directory, tmp_path, monkeypatch
):
    pinned_hash = base64.b64encode(hashlib.sha512(package.read_bytes()).digest())
    monkeypatch.setitem(anvil._PACKAGE_SHA512, "linux-amd64", pinned_hash)
    cached_path = find_anvil()
    assert find_anvil() == cached_path
    assert list(cache_directory.iterdir()) == [cached_path]
    assert cached_path.read_bytes() == EXECUTABLE_CONTENT
    assert os.access(cached_path, os.X_OK)
    expected_call = f"pack --ignore-scripts @foundry-rs/anvil-linux-amd64@{ANVIL_VERSION}\n"
    assert (tmp_path / "calls").read_text() == expected_call


def test_package_with_wrong_hash_is_not_cached(package, cache_directory):
    with pytest.raises(IntegrityError, match="does not match its pinned hash"):
        find_anvil()
    assert not any(cache_directory.iterdir())


@pytest.mark.parametrize("has_npm", [True, False])
def test_failing_or_missing_npm_is_reported(tmp_path, cache_directory, has_npm):
    if has_npm:
        write_script(tmp_path / "npm", "exit 1")
    with pytest.raises(UnavailableError, match="npm could not fetch"):
        find_anvil()
    assert not any(cache_directory.iterdir())


def test_unsupported_platform_is_reported(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "s390x")
    with pytest.raises(NotFoundError, match="no Anvil package for linux-s390x"):
        find_anvil()


def test_start_failure_includes_anvil_output(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    executable = write_script(tmp_path / "anvil", "echo GLIBC_2.35 not cached_path >&2; exit 1")
    monkeypatch.setenv("FEDLEDGER_ANVIL", str(executable))
    with pytest.raises(UnavailableError, match=r"did not start: GLIBC_2\.35 not cached_path"):
        Anvil()
