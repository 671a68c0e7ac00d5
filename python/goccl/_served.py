"""``init_method="goccl://host:port/JOB"``: the ranks meet at a ``goccl serve``.

torch wants a store, and a running job must not need the server. So once the ranks have met, rank 0 opens a store of
their own. That has no password, so goccl's groups keep out of it: they descend from the communicator that met there.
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

_meetings: list[tuple[Any, Any]] = []  # A store and its communicator, until the default group takes that.


def meet(url: str, timeout: timedelta = timedelta(minutes=30), **_options: object) -> Iterator[tuple[Any, int, int]]:
    import torch.distributed as dist

    from goccl import _extension

    parts = urlsplit(url)
    query = parse_qs(parts.query)
    rank, size = (_number(query, name) for name in ("rank", "world_size"))
    job = unquote(parts.path.strip("/"))
    if not job or not parts.hostname or not parts.port:
        raise ValueError(f"goccl: init_method={url!r} must have the form goccl://host:port/JOB")

    met = _extension.load().meet(parts.netloc, job, rank, size, timeout)
    own, server = _way_to(parts.hostname, parts.port)
    (any_remote,) = _share(met, [int(not _is_loopback(own))])
    # A host's own name often leads it to loopback. If rank 0 went that way, it is where the others found the server.
    beside_server = _is_loopback(own) and any_remote > 0
    store = _open_store(own, beside_server, size, timeout) if rank == 0 else None
    place = f"{'' if beside_server else own} {store.port}".encode() if store else b""
    host, _, port = bytes(_share(met, list(place.ljust(128, b"\0")))).rstrip(b"\0").decode().rpartition(" ")
    store = store or dist.TCPStore(host or server, int(port), size, timeout=timeout)
    _meetings[:] = [(store, met)]
    yield store, rank, size
    raise RuntimeError("goccl: the ranks of one init_method meet once")


def _number(query: dict[str, list[str]], name: str) -> int:
    text = query[name][-1] if name in query else os.environ.get(name.upper(), "")
    if not text.strip().isdecimal():
        raise ValueError(f"goccl: pass {name}= to init_process_group, or set {name.upper()}")
    return int(text)


def take_parent(store: Any) -> Any:
    """The communicator that met for this store, the first time that it is asked for; or None."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return _meetings.pop()[1] if _meetings and _meetings[0][0] is store else None


def _share(backend: Any, numbers: list[int]) -> list[int]:
    """Adds up every rank's numbers."""
    import torch

    tensor = torch.tensor(numbers, device="cpu")
    backend.allreduce([tensor]).wait()
    return list(map(int, tensor))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _way_to(host: str, port: int) -> tuple[str, str]:
    """This host's address on the way to the server, and the server's. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0]), str(address[0])


def _open_store(own: str, everywhere: bool, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    if everywhere:
        return dist.TCPStore(own, 0, size, True, timeout, wait_for_workers=False)
    listener = socket.create_server((own, 0), family=socket.AF_INET6 if ":" in own else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(own, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
