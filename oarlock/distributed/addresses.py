"""Which addresses a run listens on."""

import os
import socket
from contextlib import suppress
from functools import partial
from importlib import import_module
from ipaddress import ip_address
from typing import Any

from oarlock.distributed.errors import ProcessError
from oarlock.distributed.membership import LOOPBACK

# The address that Gloo was given, in place of that of the machine's name.
_chosen: str | None = None


def resolve(host: str) -> str:
    """The IP address of a host, of version 4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ProcessError(f"Cannot find the address of the machine {host!r}: {error}.") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def with_port(address: str, port: int) -> str:
    """An IP address and a port, as JAX takes them."""
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def free_port() -> int:
    """A port on loopback that nothing listens on."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def check_can_listen(address: str, port: int) -> None:
    """Refuse an address that JAX's coordinator would crash on, or share with another run."""
    try:
        socket.create_server((address, port), family=_family(address)).close()
    except OSError as error:
        raise ProcessError(
            f"Process 0 cannot listen on {with_port(address, port)}: "
            f"{os.strerror(error.errno or 0)}. The coordinator must be an address of the machine "
            "that runs process 0, with a port that no other run is using."
        ) from None


def listening_socket() -> socket.socket:
    """One on a free port of the address that Gloo listens on."""
    address = _chosen or resolve(socket.gethostname())
    try:
        return socket.create_server((address, 0), family=_family(address), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ProcessError(f"Cannot listen on {address} for other processes: {error}.") from None


def bypass_proxies(address: str) -> None:
    """gRPC would send even loopback traffic to a web proxy."""
    if any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        others = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, (others, address)))  # noqa: SIM112


def place_collectives(coordinator: str, port: int) -> None:
    """Have Gloo and NCCL keep to loopback if the coordinator does, and otherwise be reachable.

    Gloo takes the address of the machine's name, and JAX has no setting for another. So where
    that address is of the wrong kind, and only there, this gives one to jaxlib's own function.
    """
    global _chosen
    local = ip_address(coordinator).is_loopback
    if local:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with suppress(ProcessError):
        if ip_address(resolve(socket.gethostname())).is_loopback == local:
            return
    _chosen = address = coordinator if local else _own_address_towards(coordinator, port)
    try:
        bindings: Any = import_module("jaxlib._jax")
        make = bindings.make_gloo_tcp_collectives
    except (ImportError, AttributeError):
        raise ProcessError(
            f"This version of jaxlib cannot be told to listen on {address}. Make the name "
            f"{socket.gethostname()!r} stand for that address in /etc/hosts."
        ) from None
    bindings.make_gloo_tcp_collectives = partial(make, hostname=address)


def _own_address_towards(address: str, port: int) -> str:
    # Connecting a datagram socket picks a route, and sends nothing.
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        return str(probe.getsockname()[0])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
