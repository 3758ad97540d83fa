"""Reserving a port for a server that starts later or restarts."""

import socket
from contextlib import contextmanager


@contextmanager
def reserve_port():
    """Yield a port that the kernel assigns to no other socket, but that a server can bind."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]
