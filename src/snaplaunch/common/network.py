"""The address and the interface by which a node reaches the others of its job.

gloo would take the address of the host's own name, which on many systems is 127.0.1.1.
"""

import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from snaplaunch.common.processes import hostname

_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Route:
    host: str  # what the other nodes should call this one
    interface: str | None = None


def route_to(peers: Iterable[str]) -> Route:
    """Return the route to the first of `peers` that is not reached over the loopback."""
    for address in filter(None, map(_own_address_towards, peers)):
        if not ipaddress.ip_address(address).is_loopback:
            is_named = _own_address_towards(hostname()) == address
            return Route(hostname() if is_named else address, _interface_of(address))
    return Route(hostname())


def _own_address_towards(peer: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # this only asks the kernel for a route, and sends nothing
        return str(probe.getsockname()[0])
    return None


def _interface_of(address: str) -> str | None:
    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    return None
