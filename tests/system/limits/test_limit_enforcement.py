"""Processes with capped memory reject over-limit input, with an error that names the limit."""

import sys

import pytest

from fedledger_registry.errors import FedledgerError
from fedledger_registry.http.client import HttpClient
from tests.system.limits.cases import CASES, run_capped_targets

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps another process's memory"),
]

MAX_PEAK_GROWTH_KIB = 400 << 10


def test_over_limit_input_is_rejected_with_bounded_memory(tmp_path, subtests):
    with run_capped_targets(tmp_path) as targets:
        services = (targets.node, targets.hub)
        idle_peaks = [service.read_memory_kib("VmHWM") for service in services]
        for name, (prepare, expected_message) in CASES.items():
            with subtests.test(name), targets.cleanup:
                send_input = prepare(targets)
                with pytest.raises(FedledgerError, match=expected_message):
                    send_input()
        for service, idle_peak in zip(services, idle_peaks, strict=True):
            assert service.read_memory_kib("VmHWM") - idle_peak < MAX_PEAK_GROWTH_KIB
            assert HttpClient(service.url).request_json("GET", "/openapi.json")["paths"]
