"""The network interface on which gloo listens.

By default it listens at the address of the host's name. Debian and Ubuntu map that name to 127.0.1.1, which no other
host can reach.
"""

import ipaddress
import logging
import os
import socket
import sys
from pathlib import Path

log = logging.getLogger("vidlang")

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ROUTES = Path("/proc/net/route")
_ROUTE_IS_UP = 0x1


def choose_gloo_interface() -> None:
    """Name the interface that leads to rank 0, if the job spans hosts and this one's name is a loopback address."""
    environment, master = os.environ, os.environ.get("MASTER_ADDR", "")
    if _VARIABLE in environment or environment.get("WORLD_SIZE", "1") == environment.get("LOCAL_WORLD_SIZE", "1"):
        return
    own, first = _address_of(socket.gethostname()), _address_of(master)
    # Gloo also falls back to loopback for a name that does not resolve.
    if (own and not own.is_loopback) or not first or master in ("localhost", "127.0.0.1") or not _ROUTES.exists():
        return
    if interface := _interface_to(first, _ROUTES.read_text()):
        log.info(f"this host's name is no address that others can reach, so gloo uses {interface}; see {_VARIABLE}")
        environment[_VARIABLE] = interface


def _address_of(host: str) -> ipaddress.IPv4Address | None:
    try:
        return ipaddress.IPv4Address(socket.gethostbyname(host)) if host else None
    except OSError:
        return None


def _interface_to(address: ipaddress.IPv4Address, table: str) -> str | None:
    """By the kernel's routes. On rank 0's own host `address` is loopback, and gets the default route or else any."""
    wanted, found = int.from_bytes(address.packed, sys.byteorder), []
    for name, destination, _, flags, _, _, metric, mask, *_ in map(str.split, table.splitlines()[1:]):
        leads_there = wanted & int(mask, 16) == int(destination, 16)
        if name != "lo" and int(flags, 16) & _ROUTE_IS_UP and (leads_there or address.is_loopback):
            found.append((not leads_there, -int(mask, 16).bit_count(), int(metric), name))
    return min(found)[-1] if found else None
