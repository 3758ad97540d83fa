"""Today's product offers every external name of release 1. Additions pass; removals fail."""

from pathlib import Path

import pytest

from tests.compatibility.interfaces import STATIC_INTERFACES, describe_running_services
from tests.compatibility.services import ConsortiumProcesses, extract_archive

SNAPSHOT_DIRECTORY = Path(__file__).parent / "release_1" / "interfaces"
SERVICE_INTERFACES = ["node_openapi", "hub_openapi", "operation_labels", "metrics", "aggregations"]


def find_breaking_changes(released, current):
    """Return the released lines that are gone, and new obligations on released interfaces."""
    removed = {line for line in released - current if not line.endswith(" required")}
    required = {
        line
        for line in current - released
        if line.endswith(" required") and _find_owner(line, current) in released
    }
    return sorted(removed | required)


def _find_owner(line, lines):
    """Return the command, operation, component or method whose input `line` describes."""
    words = line.split()[:-2]
    while words and " ".join(words) not in lines:
        words.pop()
    return " ".join(words)


def read_snapshot(name):
    lines = set((SNAPSHOT_DIRECTORY / f"{name}.txt").read_text().splitlines())
    assert lines
    return lines


@pytest.fixture(scope="module")
def service_interfaces(tmp_path_factory):
    with ConsortiumProcesses(extract_archive(tmp_path_factory.mktemp("interfaces"))) as processes:
        processes.start_services("chain", "hub", "north")
        return describe_running_services(processes)


@pytest.mark.parametrize("name", STATIC_INTERFACES)
def test_static_interface_is_backward_compatible(name):
    assert find_breaking_changes(read_snapshot(name), set(STATIC_INTERFACES[name]())) == []


@pytest.mark.parametrize("name", SERVICE_INTERFACES)
def test_service_interface_is_backward_compatible(name, service_interfaces):
    assert find_breaking_changes(read_snapshot(name), service_interfaces[name]) == []


@pytest.mark.parametrize(
    ("added", "removed", "expected"),
    [
        (["run --new flag"], [], []),
        (["stop", "stop --id single", "stop --id single required"], [], []),
        ([], ["run --dir single required"], []),
        (["run --output single"], ["run --out single"], ["run --out single"]),
        (["run --out single required"], [], ["run --out single required"]),
        (["run --id single", "run --id single required"], [], ["run --id single required"]),
    ],
)
def test_only_removals_and_new_required_inputs_are_breaking(added, removed, expected):
    released = {"run", "run --out single", "run --dir single", "run --dir single required"}
    assert find_breaking_changes(released, (released | set(added)) - set(removed)) == expected
