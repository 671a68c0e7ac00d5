"""``init_method="goccl://host:port/JOB"``: the ranks find each other at a ``goccl serve``.

torch needs a store, and a running job must not depend on the server. So once the ranks have joined, rank 0 opens a
TCPStore for them. That store has no password, so goccl's groups do not use it. They are made as subgroups of the
communicator that was joined at the server. A rank that cannot dial the store reaches it through that communicator.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, unquote, urlsplit

if TYPE_CHECKING:
    from collections.abc import Iterator

# The latest rendezvous's store and backend, until the default group takes the backend.
_unclaimed: list[tuple[Any, Any]] = []
# The backend that carries the latest store's traffic, if any rank needs that. The store outlives any one group.
_tunnelling: list[Any] = []
_DIAL_SECONDS = 2


def join_at_server(
    url: str, timeout: timedelta = timedelta(minutes=30), **_options: object
) -> Iterator[tuple[Any, int, int]]:
    """Yield a store, the rank and the world size, as torch expects of a rendezvous handler."""
    import torch.distributed as dist

    from goccl import _extension

    parts = urlsplit(url)
    query = parse_qs(parts.query)
    rank, size = (_int_argument(query, name) for name in ("rank", "world_size"))
    job = unquote(parts.path.strip("/"))
    if not job or not parts.hostname or not parts.port:
        raise ValueError(f"goccl: init_method={url!r} must have the form goccl://host:port/JOB")

    parent = _extension.load().join_at_server(parts.netloc, job, rank, size, timeout)
    own, server = _route_to(parts.hostname, parts.port)
    (any_remote,) = _all_reduce(parent, [int(not _is_loopback(own))])
    # A host's own name often resolves to loopback. If rank 0 reached the server over loopback and others did not, it is
    # on the server's host, and they can reach its store at the server's address.
    on_server_host = _is_loopback(own) and any_remote > 0
    store = _open_store(own, on_server_host, size, timeout) if rank == 0 else None
    if store:
        parent.offer_address(f"[{own}]:{store.port}")
    # Rank 0 broadcasts its store's address: the other ranks add only zeros to it.
    address = f"{'' if on_server_host else own} {store.port}".encode() if store else b""
    received = bytes(_all_reduce(parent, list(address.ljust(128, b"\0"))))
    host, _, port = received.rstrip(b"\0").decode().rpartition(" ")
    at = (host or server, int(port))
    tunnels = store is None and not _can_dial(at)
    (any_tunnel,) = _all_reduce(parent, [int(tunnels)])
    _tunnelling[:] = [parent] if any_tunnel else []
    if tunnels:
        at = ("127.0.0.1", parent.tunnel(0))
    store = store or dist.TCPStore(*at, size, timeout=timeout)
    _unclaimed[:] = [(store, parent)]
    yield store, rank, size
    raise RuntimeError("goccl: the ranks of one init_method meet once")


def _int_argument(query: dict[str, list[str]], name: str) -> int:
    text = query[name][-1] if name in query else os.environ.get(name.upper(), "")
    if not text.strip().isdecimal():
        raise ValueError(f"goccl: pass {name}= to init_process_group, or set {name.upper()}")
    return int(text)


def take_parent(store: Any) -> Any:
    """Return the backend that was joined along with this store, or None. Each is returned only once."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not _unclaimed or _unclaimed[0][0] is not store:
        return None
    _, parent = _unclaimed.pop()
    return parent


def _all_reduce(backend: Any, numbers: list[int]) -> list[int]:
    """Return the sums of all ranks' numbers."""
    import torch

    tensor = torch.tensor(numbers, device="cpu")
    backend.allreduce([tensor]).wait()
    return list(map(int, tensor))


def _can_dial(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, _DIAL_SECONDS).close()
    except OSError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _route_to(host: str, port: int) -> tuple[str, str]:
    """Return the local address from which this host reaches the server, and the server's address."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # For a datagram socket this sends nothing.
        return str(probe.getsockname()[0]), str(address[0])


def _open_store(own: str, everywhere: bool, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    if everywhere:
        return dist.TCPStore(own, 0, size, True, timeout, wait_for_workers=False)
    listener = socket.create_server((own, 0), family=socket.AF_INET6 if ":" in own else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(own, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
