"""Stores snapshots in a directory. docs/reference/formats.md has its layout.

A checkpoint is written under a hidden name, and is published by renaming it. The writer first asks the server whether
it still has the lease. It could be stopped just after that. So a worker that becomes the writer takes away every other
writer's hidden directory, and their renaming then fails. A checkpoint that the server does not confirm is kept under
another name, since it may be the job's last.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp

from goccl.elastic._snapshot import Snapshot

if TYPE_CHECKING:
    from collections.abc import Callable

_VERSION = 1
_KEPT = 2
_log = logging.getLogger("goccl.elastic")


class Checkpoints:
    """One rank's part in a job's checkpoints."""

    def __init__(self, directory: str | os.PathLike[str], rank: int, ranks: int) -> None:
        self._directory, self._rank, self._ranks = Path(directory).expanduser().absolute(), rank, ranks
        self._directory.mkdir(parents=True, exist_ok=True)
        self._thread = ThreadPoolExecutor(1, "goccl checkpoint")
        self._writing: Future[None] | None = None
        warnings.filterwarnings("ignore", "torch.distributed is disabled.* single process")  # Each rank is on its own.

    def _by_step(self, prefix: str = "step") -> dict[int, Path]:
        found = ((re.fullmatch(rf"{prefix}-([0-9]+)", path.name), path) for path in self._directory.iterdir())
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def _remove(self, path: Path) -> None:
        """Take it away in one step, and then delete it."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(self._directory / f".removing-{secrets.token_hex(8)}"), ignore_errors=True)

    def shut_out_others(self, worker: int) -> None:
        for path in [*self._directory.glob(".writing-*"), *self._directory.glob(".removing-*")]:
            if not path.name.startswith(f".writing-{worker:x}-"):
                self._remove(path)

    def latest(self, after: int) -> tuple[int, Snapshot] | None:
        """Read the latest checkpoint, if it is of a later step than `after`."""
        step, path = max(self._by_step().items(), default=(0, Path()))
        if step <= after:
            return None
        described = json.loads((path / "job.json").read_bytes())
        if described.get("version") != _VERSION:
            raise ValueError(f"goccl: {path} has version {described.get('version')}, and this goccl reads {_VERSION}")
        if described["ranks"] != self._ranks:
            raise ValueError(f"goccl: {path} is for workers of {described['ranks']} ranks, not {self._ranks}")
        reader = dcp.FileSystemReader(path / f"rank-{self._rank}")
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
        tensors = {name: torch.empty(t.size, dtype=t.properties.dtype, device="cpu") for name, t in stored.items()}
        dcp.load(tensors, storage_reader=reader, no_dist=True)
        _log.warning("goccl: resuming from %s", path)
        return step, Snapshot(tensors)

    def save(self, step: int, take: Callable[[], Snapshot], worker: int, holds_lease: Callable[[int], bool]) -> None:
        """Wait for the last checkpoint, take a snapshot, and write that in the background."""
        try:
            self.wait()
        except (OSError, dcp.CheckpointException) as error:  # Training is worth more than one checkpoint.
            _log.warning("goccl: a checkpoint could not be written: %s", error)
        self._writing = self._thread.submit(self._write, step, take(), worker, holds_lease)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, snapshot: Snapshot, worker: int, holds_lease: Callable[[int], bool]) -> None:
        hidden, published = self._directory / f".writing-{worker:x}-{step}", self._directory / f"step-{step}"
        if published.exists():
            return
        try:
            part = hidden / f"unfinished-{self._rank}"
            dcp.save(snapshot.tensors, storage_writer=dcp.FileSystemWriter(part), no_dist=True)
            if self._rank == 0:
                _write_durably(
                    hidden / "job.json", json.dumps({"version": _VERSION, "step": step, "ranks": self._ranks})
                )
            part.rename(hidden / f"rank-{self._rank}")
            if len(list(hidden.glob("rank-*"))) < self._ranks:
                return  # The last rank to finish publishes it.
            if holds_lease(worker):
                hidden.rename(published)
            elif hidden.exists():
                kept = hidden.rename(self._directory / f"unconfirmed-{step}")
                _log.warning(
                    "goccl: the server did not confirm the lease, so no worker will resume from %s. "
                    "If no other workers have gone on, you can rename it to %s",
                    kept,
                    published.name,
                )
        except (OSError, dcp.CheckpointException):
            self._remove(hidden)
            if not published.exists() and holds_lease(worker):  # Otherwise another rank or worker has taken it away.
                raise
        self._remove_old(step)

    def _remove_old(self, latest: int) -> None:
        published, unconfirmed = self._by_step(), self._by_step("unconfirmed")
        outdated = [path for step, path in unconfirmed.items() if step < latest or step in published]
        for path in [*list(published.values())[:-_KEPT], *outdated]:
            self._remove(path)


def _write_durably(path: Path, text: str) -> None:
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file)
