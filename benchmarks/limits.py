"""Time how quickly memory-capped processes reject input that exceeds each limit (Linux only).

    python -m benchmarks.limits

The time for a file includes its upload, and the time for a command includes process start-up. Rate
limits are lowered so that the benchmark can exceed them.
"""

import sys
import tempfile
import time
from pathlib import Path

from fedledger_registry.errors import FedledgerError
from tests.system.limits.cases import CASES, MEMORY_HEADROOM_BYTES, run_capped_targets

TARGET_SECONDS = 1.0


def main() -> None:
    """Print each case's time to rejection, and the growth of the services' peak memory."""
    slow_cases = []
    with tempfile.TemporaryDirectory() as directory, run_capped_targets(Path(directory)) as targets:
        services = {"node": targets.node, "hub": targets.hub}
        idle_peak_kib = {
            name: service.read_memory_kib("VmHWM") for name, service in services.items()
        }
        for name, (prepare_case, expected_message) in CASES.items():
            with targets.cleanup:
                send_input = prepare_case(targets)
                start_time = time.perf_counter()
                try:
                    send_input()
                except FedledgerError as error:
                    seconds = time.perf_counter() - start_time
                    message = str(error)
                else:
                    sys.exit(f"{name}: the input was accepted.")
            if expected_message not in message:
                sys.exit(f"{name}: expected {expected_message!r} in the error, but got: {message}")
            print(f"{name:<28}{seconds * 1000:>8.1f} ms", flush=True)
            if seconds >= TARGET_SECONDS:
                slow_cases.append(name)
        for name, service in services.items():
            growth_mib = (service.read_memory_kib("VmHWM") - idle_peak_kib[name]) >> 10
            allowed_mib = MEMORY_HEADROOM_BYTES >> 20
            print(f"The {name}'s peak memory grew by {growth_mib} MiB of {allowed_mib} allowed.")
    print(f"Slower than {TARGET_SECONDS:g} s: {', '.join(slow_cases) or 'none'}.")


if __name__ == "__main__":
    main()
