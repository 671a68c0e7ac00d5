"""goccl without torch. Names and arguments are nccl4py's."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import byref, c_int, c_uint64
from typing import TYPE_CHECKING, Any

from goccl import _calls, _capi
from goccl._calls import PreMulSum, RedOp, thread
from goccl._capi import as_int, check, library
from goccl._device import DevComm, NCCLDevCommRequirements, NCCLTeam
from goccl._ids import UniqueId, id_bytes, local_unique_id
from goccl._options import CommShrinkFlag, CommSuspendFlag, Config, NcclCommMemStat
from goccl._resources import RegisteredBuffer, Resource, WaitSignalDesc, Window, WindowFlag

if TYPE_CHECKING:
    from collections.abc import Sequence

    from goccl._types import NcclDataType

_MAX_RANKS_IN_PROCESS = 1024
_NO_OP = RedOp.SUM  # For calls that take none.


# Keeps communicators that have windows from being garbage-collected, along with the windows' arrays. Other ranks may
# put into a window at any time.
_with_windows: set[Communicator] = set()


class Communicator:
    """One rank's end of a communicator.

    Arrays are contiguous, and have the buffer protocol or DLPack. A call on host memory returns when it is complete.
    One on CUDA memory returns when it is enqueued on `stream`, and its arrays must live until the stream has passed it.
    """

    device_api_support, host_rma_support, multimem_support = True, True, False
    gin_type = railed_gin_type = 0  # nccl4py's NcclGinType.NONE

    def __init__(self) -> None:
        """Make a communicator that has no ranks. A new rank calls `grow` on it."""
        self._handle, self._rank, self._size, self._config = 0, -1, 0, Config()
        self._registered: set[Resource] = set()
        self._host_windows: weakref.WeakSet[Window] = weakref.WeakSet()  # Some may have been closed.
        self._had_cuda_window = False
        self._run = _capi.glue().gocclPythonRun()

    @classmethod
    def _create_with(cls, function: str, config: Config, *arguments: Any) -> Communicator:
        """Make a communicator with the C function of that name, which takes `arguments` before its config."""
        handle = c_uint64()
        options = _capi.Config(
            ctypes.sizeof(_capi.Config), (config.comm_name or "").encode(), config.timeout, _capi.interrupt()
        )
        options.min_channels = as_int("min_ctas", config.min_ctas or 0)
        options.max_channels = as_int("max_ctas", config.max_ctas or 0)
        try:
            check(getattr(library(), function)(byref(handle), *arguments, byref(options)))
        except BaseException:
            if handle:  # The ranks have joined, and then a signal handler raised.
                library().gocclCommAbort(handle)
                library().gocclCommDestroy(handle)
            raise
        made = cls._of_handle(handle.value)
        made._config = config
        return made

    @classmethod
    def _of_handle(cls, handle: int) -> Communicator:
        made, rank, size = cls(), c_int(), c_int()
        if handle:
            check(library().gocclCommRank(c_uint64(handle), byref(rank), byref(size)))
            made._handle, made._rank, made._size = handle, rank.value, size.value
        return made

    @classmethod
    def init(
        cls, nranks: int, rank: int, unique_id: UniqueId | bytes | Sequence[UniqueId], config: Config | None = None
    ) -> Communicator:
        """Make a communicator, and return when all ranks have joined. Of a list of ids, only the first is used."""
        return cls._create_with(
            "gocclCommInit", config or Config(), id_bytes(unique_id), as_int("rank", rank), as_int("nranks", nranks)
        )

    def initialize(
        self, nranks: int, rank: int, unique_id: UniqueId | bytes | Sequence[UniqueId], config: Config | None = None
    ) -> None:
        """Do what `init` does, on a communicator that has no ranks yet."""
        if self._handle:
            raise ValueError("goccl: this communicator has ranks already")
        self.__dict__.update(self.init(nranks, rank, unique_id, config).__dict__)

    @classmethod
    def init_all(cls, devices: int | Sequence[int]) -> list[Communicator]:
        """Make all ranks of a communicator in this process: the given number, or one for each listed device.

        Each rank takes the GPU of its first CUDA call.
        """
        from concurrent.futures import ThreadPoolExecutor

        size = devices if isinstance(devices, int) else len(devices)
        if not 1 <= size <= _MAX_RANKS_IN_PROCESS:
            raise ValueError(f"goccl: a process can have from 1 to {_MAX_RANKS_IN_PROCESS} ranks, not {size}")
        unique_id = local_unique_id()
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(lambda rank: cls.init(size, rank, unique_id), range(size)))

    @classmethod
    def from_env(cls, config: Config | None = None) -> Communicator:
        """Join the processes that torchrun, mpirun or srun started. Without a launcher, this is the only rank."""
        return cls._create_with("gocclCommInitFromEnv", config or Config())

    @property
    def is_valid(self) -> bool:
        """Whether it has ranks, and has not been destroyed."""
        return self._handle != 0

    @property
    def rank(self) -> int:
        self._require_handle()
        return self._rank

    @property
    def nranks(self) -> int:
        self._require_handle()
        return self._size

    def _require_handle(self) -> c_uint64:
        if not self._handle:
            raise ValueError("goccl: this communicator has no ranks, or has been destroyed")
        return c_uint64(self._handle)

    def _call(
        self, kind: int, send: Any, recv: Any, op: Any, root: int, stream: Any, bits: int = 0, feedback: Any = None
    ) -> None:
        # The fast path in C runs calls on plain host arrays. It refuses any other call without doing anything, and the
        # general path below then runs that call or says what is wrong with it.
        if thread.group is None and op.__class__ is RedOp and not bits and feedback is None:
            result = self._run(self._handle, kind, send, recv, op, root)
            if not result:
                return
            if result != _capi.INVALID_ARGUMENT:
                check(result)
        is_root = root == self._rank
        sends = kind not in (_capi.RECV, _capi.BARRIER) and (is_root or kind not in (_capi.BROADCAST, _capi.SCATTER))
        receives = kind not in (_capi.SEND, _capi.BARRIER) and (is_root or kind not in (_capi.REDUCE, _capi.GATHER))
        if (sends and send is None) or (receives and recv is None):
            raise TypeError(
                f"goccl: {'sendbuf' if sends and send is None else 'recvbuf'} is None, but this rank needs it"
            )
        arrays = (send if sends else None, recv if receives else None, feedback)
        _calls.submit(self._require_handle().value, self._size, kind, arrays, op, root, stream, bits)

    def allreduce(
        self,
        sendbuf: Any,
        recvbuf: Any,
        op: RedOp | PreMulSum = RedOp.SUM,
        *,
        stream: Any = None,
        bits: int = 0,
        feedback: Any = None,
    ) -> None:
        """With `bits` of 8 or 4, each value travels in so many.

        `feedback` is then optional. It has a float32 for each element of sendbuf, starts as zeros, and carries what one
        call rounds away into the next.
        """
        self._call(_capi.ALL_REDUCE, sendbuf, recvbuf, op, 0, stream, bits, feedback)

    def reduce(
        self,
        sendbuf: Any,
        recvbuf: Any,
        op: RedOp | PreMulSum = RedOp.SUM,
        root: int | None = None,
        *,
        stream: Any = None,
    ) -> None:
        """With no root, every rank receives the result."""
        self._call(_capi.ALL_REDUCE if root is None else _capi.REDUCE, sendbuf, recvbuf, op, root or 0, stream)

    def reduce_scatter(
        self,
        sendbuf: Any,
        recvbuf: Any,
        op: RedOp | PreMulSum = RedOp.SUM,
        *,
        stream: Any = None,
        bits: int = 0,
        feedback: Any = None,
    ) -> None:
        """`bits` and `feedback` are as in `allreduce`."""
        self._call(_capi.REDUCE_SCATTER, sendbuf, recvbuf, op, 0, stream, bits, feedback)

    def broadcast(self, sendbuf: Any, recvbuf: Any, root: int, *, stream: Any = None) -> None:
        self._call(_capi.BROADCAST, sendbuf, recvbuf, _NO_OP, root, stream)

    def allgather(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        self._call(_capi.ALL_GATHER, sendbuf, recvbuf, _NO_OP, 0, stream)

    def gather(self, sendbuf: Any, recvbuf: Any, root: int | None = None, *, stream: Any = None) -> None:
        """With no root, every rank receives the result."""
        self._call(_capi.ALL_GATHER if root is None else _capi.GATHER, sendbuf, recvbuf, _NO_OP, root or 0, stream)

    def scatter(self, sendbuf: Any, recvbuf: Any, root: int, *, stream: Any = None) -> None:
        self._call(_capi.SCATTER, sendbuf, recvbuf, _NO_OP, root, stream)

    def alltoall(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        self._call(_capi.ALL_TO_ALL, sendbuf, recvbuf, _NO_OP, 0, stream)

    def send(self, sendbuf: Any, peer: int, *, stream: Any = None) -> None:
        self._call(_capi.SEND, sendbuf, None, _NO_OP, peer, stream)

    def recv(self, recvbuf: Any, peer: int, *, stream: Any = None) -> None:
        if peer == -1:  # The core would take it for any rank, and so hide a neighbour that did not wrap around.
            raise ValueError(f"goccl: peer -1 is not a rank from 0 to {self.nranks - 1}")
        self._call(_capi.RECV, None, recvbuf, _NO_OP, peer, stream)

    def barrier(self) -> None:
        """Wait on the host for every rank."""
        self._call(_capi.BARRIER, None, None, _NO_OP, 0, None)

    def register_buffer(self, buffer: Any) -> RegisteredBuffer:
        """Keep an array alive, and let other processes keep it mapped, which speeds up large calls on a GPU."""
        return RegisteredBuffer(buffer, self._registered, self._require_handle())

    def register_window(self, buffer: Any, flags: WindowFlag | None = None) -> Window:
        """Make a window of one array from each rank. Every rank calls it, for its windows in the same order."""
        if flags not in (None, *range(4)):
            raise ValueError(f"goccl: {flags!r} is not a window's flags")
        team = self.team_lsa
        members = range(self._rank - team.rank, self._rank - team.rank + team.n_ranks)
        window = Window(buffer, self._registered, self._require_handle(), members, self._size)
        if window._memory.cuda:
            self._had_cuda_window = True
        else:
            self._host_windows.add(window)
        _with_windows.add(self)
        return window

    def create_dev_comm(self, requirements: NCCLDevCommRequirements | None = None) -> DevComm:
        """Make a device communicator, for kernels that include goccl_device.h.

        Every rank calls it. All ranks must make their device communicators and windows in the same order.
        """
        return DevComm(self._require_handle(), requirements or NCCLDevCommRequirements(), self._registered)

    @property
    def team_world(self) -> NCCLTeam:
        return NCCLTeam(self.nranks, self.rank, 1)

    @property
    def team_lsa(self) -> NCCLTeam:
        """The ranks whose symmetric windows this one's kernels can address."""
        rank, size = c_int(), c_int()
        check(library().gocclCommTeam(self._require_handle(), byref(rank), byref(size)))
        return NCCLTeam(size.value, rank.value, 1)

    @property
    def team_rail(self) -> NCCLTeam:
        """The ranks that have this one's place in their `team_lsa`."""
        size = self.team_lsa.n_ranks
        return NCCLTeam(self._size // size, self._rank // size, size)

    @property
    def n_lsa_teams(self) -> int:
        return self.team_rail.n_ranks

    def team_rank_to_world(self, team: NCCLTeam, team_rank: int) -> int:
        return self.rank + (team_rank - team.rank) * team.stride

    def team_rank_to_lsa(self, team: NCCLTeam, team_rank: int) -> int:
        return self.team_lsa.rank + (team_rank - team.rank) * team.stride

    def close_all_resources(self) -> None:
        """Close every window, registration and device communicator."""
        for registration in list(self._registered):
            registration.close()
        _with_windows.discard(self)

    def put_signal(
        self,
        local_buffer: Any,
        peer: int,
        peer_window: Window,
        peer_window_offset: int = 0,
        signal_index: int = 0,
        context: int = 0,
        flags: int = 0,
        *,
        stream: Any = None,
    ) -> None:
        """Write an array into a peer's window, at an offset in the array's elements, and then signal to that peer."""
        if peer_window.__class__ is not Window:
            raise TypeError(f"goccl: peer_window is a {type(peer_window).__name__}, not a result of register_window")
        if not (signal_index or context or flags or thread.depth):
            result = self._run(
                self._handle, _capi.PUT_SIGNAL, local_buffer, peer_window.handle, peer_window_offset, peer
            )
            if not result:
                return
            if result != _capi.INVALID_ARGUMENT:
                check(result)
        call = self._one_sided(_capi.PUT_SIGNAL, peer, signal_index, context or flags)
        call.window, call.offset = peer_window.handle, as_int("peer_window_offset", peer_window_offset, bits=58)
        _calls.submit_one_sided(call, local_buffer, stream)

    def signal(self, peer: int, signal_index: int = 0, context: int = 0, flags: int = 0, *, stream: Any = None) -> None:
        """Signal to a peer, after all earlier puts to it. With no stream and a host window, it is on the host."""
        if stream is None and self._had_cuda_window:
            stream = self._default_stream()
        _calls.submit_one_sided(self._one_sided(_capi.SIGNAL, peer, signal_index, context or flags), None, stream)

    def wait_signal(self, descs: WaitSignalDesc | Sequence[WaitSignalDesc], *, stream: Any = None) -> None:
        """Wait for signals. Whatever their senders put before signalling has then arrived."""
        if stream is None and self._had_cuda_window:
            stream = self._default_stream()
        if isinstance(descs, WaitSignalDesc):
            if descs.op_count and not (descs.signal_index or descs.context or thread.depth) and stream is None:
                result = self._run(self._handle, _capi.WAIT_SIGNAL, None, None, descs.op_count, descs.peer)
                if not result:
                    return
                if result != _capi.INVALID_ARGUMENT:
                    check(result)
            descs = (descs,)
        with _calls.group():
            for desc in descs:
                call = self._one_sided(_capi.WAIT_SIGNAL, desc.peer, desc.signal_index, desc.context)
                count = as_int("op_count", desc.op_count)
                if count < 1:
                    raise ValueError(f"goccl: op_count is {count}; it must be positive")
                call.signals = count
                _calls.submit_one_sided(call, None, stream)

    def _default_stream(self) -> int | None:
        """Return the stream for a signal or wait that names none: the default stream, or None for the host.

        A program reads a host window as soon as a wait returns. So while one is open, waits must block the host.
        """
        on_host = any(window.is_valid for window in self._host_windows)
        return None if on_host else 0

    def _one_sided(self, kind: int, peer: int, signal_index: int, reserved: int) -> _capi.Call:
        if reserved:
            raise ValueError("goccl: context and flags must be 0")
        return _capi.Call(
            comm=self._require_handle(), kind=kind, root=as_int("peer", peer), tag=as_int("signal_index", signal_index)
        )

    def create_pre_mul_sum(self, scalar: Any, datatype: NcclDataType | None = None) -> PreMulSum:
        """Make an operator from a number, or from an array of one element of the buffers' type."""
        return PreMulSum(scalar, datatype)

    def split(self, color: int | None = None, key: int = 0, config: Config | None = None) -> Communicator:
        """Make a communicator for each color, ordered by key. Every rank calls it; one with no color gets no ranks."""
        color = -1 if color is None else as_int("color", color)
        return self._create_with(
            "gocclCommSplit", config or self._config, self._require_handle(), color, as_int("key", key)
        )

    def failed_ranks(self, quorum: bool = True) -> list[int]:
        """List the ranks that have exited, left or stopped answering. All survivors call it, and get one list.

        It raises `Error` unless the survivors outnumber the ranks that are only silent, or are as many and include
        the lowest rank. With ``quorum=False`` it returns the list regardless, and `shrink` needs no majority either.
        """
        function = library().gocclCommFailedRanks if quorum else library().gocclCommFailedRanksWithoutQuorum
        ranks, count = (c_int * self._size)(), c_int()
        check(function(self._require_handle(), ranks, byref(count), _capi.interrupt()))
        return list(ranks[: count.value])

    def shrink(
        self,
        exclude_ranks: Sequence[int] | None = None,
        config: Config | None = None,
        flag: CommShrinkFlag = CommShrinkFlag.DEFAULT,
    ) -> Communicator:
        """Make a communicator without the excluded ranks. All the others call it, and all succeed or all fail."""
        ranks = [as_int("a rank to exclude", rank) for rank in (() if exclude_ranks is None else exclude_ranks)]
        if CommShrinkFlag(flag) == CommShrinkFlag.ABORT:
            self.revoke()
        return self._create_with(
            "gocclCommShrink", config or self._config, self._require_handle(), (c_int * len(ranks))(*ranks), len(ranks)
        )

    def get_unique_id(self) -> UniqueId:
        """Make the id for `grow`."""
        return local_unique_id()

    def grow(
        self,
        nranks: int,
        unique_id: UniqueId | bytes | None = None,
        rank: int | None = None,
        config: Config | None = None,
    ) -> Communicator:
        """Make a larger communicator.

        Every existing rank calls it, and one of them passes the id. Each new rank calls it on `Communicator()`, with
        the id and its own rank.
        """
        if self._handle:
            if rank is not None:
                raise ValueError("goccl: only a newcomer gives a rank, and it calls Communicator().grow")
            given = None if unique_id is None else id_bytes(unique_id)
            return self._create_with(
                "gocclCommGrow", config or self._config, self._require_handle(), given, as_int("nranks", nranks)
            )
        if unique_id is None or rank is None:
            raise ValueError("goccl: a newcomer needs the unique id and its rank")
        return self.init(nranks, rank, unique_id, config)

    def suspend(self, flags: CommSuspendFlag = CommSuspendFlag.MEM) -> None:
        """Wait for unfinished calls, and give up links and GPU memory until `resume`. Every rank calls both."""
        if flags != CommSuspendFlag.MEM:
            raise ValueError(f"goccl: {flags!r} is not a suspension's flags")
        check(library().gocclCommSuspend(self._require_handle(), _capi.interrupt()))

    def resume(self) -> None:
        check(library().gocclCommResume(self._require_handle(), _capi.interrupt()))

    def get_mem_stat(self, stat: NcclCommMemStat) -> int:
        """Return a figure for the GPU memory that goccl holds, for all communicators of the process together."""
        held, suspended = c_uint64(), c_int()
        check(library().gocclCommMemory(self._require_handle(), byref(held), byref(suspended)))
        return (held.value, suspended.value, 0, held.value)[NcclCommMemStat(stat)]

    def get_async_error(self) -> _capi.Error | None:
        """Return the failure that ended the communicator, or None. That of a CUDA call shows here."""
        return _capi.Error(_capi.last_error()) if library().gocclCommError(self._require_handle()) else None

    def get_last_error(self) -> str:
        """Return the message of this thread's last error."""
        return _capi.last_error()

    def revoke(self, flags: int = 0) -> None:
        """End every call, from any thread. The rank stays a member, and can still shrink, split or grow."""
        if flags:
            raise ValueError("goccl: flags must be 0")
        check(library().gocclCommRevoke(self._require_handle()))

    def abort(self) -> None:
        """End every call, from any thread, and free the communicator."""
        handle, self._handle = c_uint64(self._handle), 0
        if handle:
            library().gocclCommAbort(handle)
            library().gocclCommDestroy(handle)
            self.close_all_resources()

    def destroy(self) -> None:
        """Wait for unfinished calls, check that the ranks agreed on the last ones, and free the communicator."""
        handle = c_uint64(self._handle)
        if handle:
            try:
                check(library().gocclCommFinalize(handle, _capi.interrupt()))
            finally:
                library().gocclCommDestroy(handle)
                self._handle = 0
                self.close_all_resources()

    finalize = destroy

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Destroy it or, after an exception, abort it."""
        if error_type is None:
            self.destroy()
        else:
            self.abort()

    def __repr__(self) -> str:
        return f"<goccl.Communicator: {f'rank {self._rank} of {self._size}' if self._handle else 'no ranks'}>"
