"""Replaces the fixed ports of the tutorial, so that its commands run beside other tests."""

import re
import socket
from contextlib import ExitStack

PORT_PATTERN = r"\b(8545|8600|870[1-4])\b"


def substitute_free_ports(script):
    """Return `script` with each of the tutorial's six ports replaced by an unused one."""
    with ExitStack() as sockets:
        free_ports = {
            port: sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in set(re.findall(PORT_PATTERN, script))
        }
    assert len(free_ports) == 6
    return re.sub(PORT_PATTERN, lambda port: str(free_ports[port[0]]), script)
