"""``init_method="goccl://host:port/JOB"``: the ranks meet at a ``goccl serve``.

torch wants a store, and a running job must not need the server. So the ranks meet there only to learn where rank 0 has
opened a store of their own.
"""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, unquote, urlsplit

if TYPE_CHECKING:
    from collections.abc import Iterator


def meet(url: str, timeout: timedelta = timedelta(minutes=30), **_: object) -> Iterator[tuple[Any, int, int]]:
    import torch.distributed as dist

    from goccl import _extension

    parts = urlsplit(url)
    query = parse_qs(parts.query)
    rank, size = (_number(query, name) for name in ("rank", "world_size"))
    job = unquote(parts.path.strip("/"))
    if not job or not parts.hostname or not parts.port:
        raise ValueError(f"goccl: init_method={url!r} must have the form goccl://host:port/JOB")

    store, place = None, ""
    if rank == 0:
        host = _address_towards(parts.hostname, parts.port)
        store = _open_store(host, size, timeout)
        place = f"{host} {store.port}"
    host, port = _extension.load().announce(parts.netloc, job, rank, size, timeout, place).split()
    yield store or dist.TCPStore(host, int(port), size, timeout=timeout), rank, size
    raise RuntimeError("goccl: the ranks of one init_method meet once")


def _number(query: dict[str, list[str]], name: str) -> int:
    text = query[name][-1] if name in query else os.environ.get(name.upper(), "")
    if not text.strip().isdecimal():
        raise ValueError(f"goccl: pass {name}= to init_process_group, or set {name.upper()}")
    return int(text)


def _address_towards(host: str, port: int) -> str:
    """This host's address on the way to the server. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _open_store(host: str, size: int, timeout: timedelta) -> Any:
    """torch's store has no password, so it listens at that one address: on loopback, if the server is."""
    import torch.distributed as dist

    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
