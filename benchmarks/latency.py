"""Time a round of 100 trees on Sparkov with network latency between the banks and the hub.

    python -m benchmarks.latency [--delay MILLISECONDS] [--megabits N] [--repeats N]

The members vote to replace the hub's URL with that of a proxy on loopback, which delays all data
by half of `--delay` in each direction. A second run also limits each bank to `--megabits` a second
in each direction. A round trip is counted whenever, on any connection, data from the hub follows
data from a bank.
"""

import argparse
import asyncio
import math
import statistics
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import uvloop

from benchmarks import inputs
from benchmarks.running import (
    create_client,
    enter_network_namespace,
    measure_seconds,
    run_demo,
    run_round,
)
from fedledger import Client, MotionRequest
from fedledger_registry.identity import Identity

PROXY_PORT = 9094


class LatencyProxy:
    """A TCP proxy on `PROXY_PORT` that runs in a background thread while its context is open.

    Args:
        hub_port: The loopback port to forward to.
        round_trip_seconds: The added latency, half of it in each direction.

    Attributes:
        round_trip_count: The number of round trips so far, over all connections.
        bytes_per_second: The bandwidth of each connection in each direction.
    """

    def __init__(self, hub_port: int, round_trip_seconds: float) -> None:
        self.round_trip_count = 0
        self.bytes_per_second = math.inf
        self._hub_port = hub_port
        self._one_way_seconds = round_trip_seconds / 2
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", PROXY_PORT)
        await asyncio.to_thread(self._stop_event.wait)
        server.close()

    async def _handle_connection(
        self, bank_reader: asyncio.StreamReader, bank_writer: asyncio.StreamWriter
    ) -> None:
        hub_reader, hub_writer = await asyncio.open_connection("127.0.0.1", self._hub_port)
        loop = asyncio.get_running_loop()
        previous_reader = None

        async def write_when_due(queue: asyncio.Queue, writer: asyncio.StreamWriter) -> None:
            while True:
                due_time, data = await queue.get()
                await asyncio.sleep(due_time - loop.time())
                if not data or writer.is_closing():
                    writer.close()
                    return
                writer.write(data)

        async def forward_data(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal previous_reader
            queue = asyncio.Queue()
            write_task = asyncio.create_task(write_when_due(queue, writer))
            sent_time = 0.0
            while True:
                data = await reader.read(1 << 20)
                if data and reader is hub_reader and previous_reader is bank_reader:
                    self.round_trip_count += 1
                previous_reader = reader
                sent_time = max(sent_time, loop.time()) + len(data) / self.bytes_per_second
                queue.put_nowait((sent_time + self._one_way_seconds, data))
                if not data:
                    break
            await write_task

        with suppress(asyncio.CancelledError):  # Stopping the proxy cancels open connections.
            await asyncio.gather(
                forward_data(bank_reader, hub_writer),
                forward_data(hub_reader, bank_writer),
                return_exceptions=True,
            )


def time_rounds(client: Client, repeats: int) -> float:
    """Return the median seconds of `repeats` rounds that `client` proposes."""
    return statistics.median(measure_seconds(lambda: run_round(client)) for _ in range(repeats))


def main() -> None:
    """Time rounds without and with the proxy, and compare the result with its lower bound."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=30)
    parser.add_argument("--megabits", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    delay_seconds = options.delay / 1e3
    enter_network_namespace()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_demo(Path(directory), *inputs.to_demo_arguments(inputs.get_sparkov_source())) as demo,
    ):
        clients = [create_client(node) for node in demo["nodes"]]
        direct_seconds = time_rounds(clients[0], options.repeats)
        with LatencyProxy(urlsplit(clients[0].members.me().hub).port, delay_seconds) as proxy:
            motion = MotionRequest(
                action="replace_hub",
                address=Identity().address,
                url=f"http://127.0.0.1:{PROXY_PORT}",
            )
            # Members vote one by one until the motion reaches its quorum.
            if not any(client.members.vote(motion).carried for client in clients):
                raise SystemExit("The motion to replace the hub did not reach its quorum.")
            delayed_seconds = time_rounds(clients[0], options.repeats)
            round_trips = proxy.round_trip_count / len(clients) / options.repeats
            proxy.bytes_per_second = options.megabits * 1e6 / 8
            limited_seconds = time_rounds(clients[0], options.repeats)

    lower_bound_seconds = round_trips * delay_seconds + direct_seconds
    print(f"On loopback {direct_seconds:.2f} s; with {options.delay:g} ms {delayed_seconds:.2f} s")
    print(
        f"{round_trips:.0f} round trips; {delayed_seconds / lower_bound_seconds:.2f} times the sum "
        "of their latency and the time on loopback"
    )
    print(f"With {options.megabits:g} Mbit/s for each bank as well {limited_seconds:.2f} s")


if __name__ == "__main__":
    main()
