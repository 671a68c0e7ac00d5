"""goccl.Communicator. Ranks are threads, unless a launcher or a signal is the point."""

import array
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import goccl
from goccl import Communicator

ROOT = Path(__file__).resolve().parents[2]


def on_ranks(size, body):
    unique_id = pickle.loads(pickle.dumps(goccl.get_unique_id()))

    def run(rank):
        with Communicator.init(size, rank, unique_id, goccl.Config(timeout=60)) as comm:
            return body(comm)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


class OldDLPack:
    """An array with nothing but DLPack before version 1."""

    def __init__(self, inner):
        self.__dlpack_device__, self.__dlpack__ = inner.__dlpack_device__, lambda stream=None: inner.__dlpack__()


class Immutable(OldDLPack):
    __module__ = "jaxlib"


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, OldDLPack, memoryview])
@pytest.mark.parametrize("count", [0, 1, 70_001])
def test_every_collective_agrees_with_numpy(wrap, count):
    data = np.random.default_rng(count).integers(-99, 99, (3, 3, count))

    def body(comm):
        rank, mine = comm.rank, data[comm.rank]
        for method, send, arguments, want in [
            (comm.allreduce, mine, [goccl.MAX], data.max(0)),
            (comm.reduce, mine, [goccl.SUM], data.sum(0)),
            (comm.reduce, mine, [goccl.PROD, 1], data.prod(0) if rank == 1 else None),
            (comm.reduce_scatter, mine, [goccl.MIN], data.min(0)[rank]),
            (comm.broadcast, mine if rank == 2 else None, [2], data[2]),
            (comm.allgather, mine, [], data),
            (comm.gather, mine, [0], data if rank == 0 else None),
            (comm.scatter, mine if rank == 1 else None, [1], data[1, rank]),
            (comm.alltoall, mine, [], data[:, rank]),
        ]:
            got = None if want is None else np.full(want.shape, 1000)
            method(*(None if a is None else wrap(a) for a in (send, got)), *arguments)
            np.testing.assert_array_equal(got, want)
        got = np.empty_like(mine)
        with goccl.group(), goccl.group():
            comm.send(wrap(mine.copy()), (rank + 1) % 3)
            comm.recv(wrap(got), (rank - 1) % 3)
        np.testing.assert_array_equal(got, data[rank - 1])
        comm.barrier()

    on_ranks(3, body)


def test_every_type_in_place():
    names = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
    exotic = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]

    def body(comm):
        values = [1 + comm.rank, 2]
        arrays = [np.array(values, name) for name in names.split()]
        arrays += [np.array(values, getattr(ml_dtypes, name)) for name in exotic]
        arrays += [torch.tensor(values).to(getattr(torch, name)) for name in names.split() + exotic]
        for each in [*arrays, bytearray(values), array.array("f", values)]:
            comm.allreduce(each, each)
            assert [complex(value) for value in each] == [3, 4], each
        flags = np.array([comm.rank, 0], bool)
        comm.allreduce(flags, flags)
        assert flags.tolist() == [True, False]

    on_ranks(2, body)


def test_scaling_and_a_longer_output():
    def body(comm):
        out = np.full(3, 7, np.float32)
        for scalar in (0.5 + comm.rank, np.array([0.5 + comm.rank], np.float32)):
            op = comm.create_pre_mul_sum(scalar)
            scalar *= 100
            comm.allreduce(np.ones(2, np.float32), out, op)
            assert out.tolist() == [2, 2, 7]

    on_ranks(2, body)


def test_bad_arguments_are_named_and_leave_it_usable():
    good, frozen = np.zeros(4), np.zeros(4)
    frozen.flags.writeable = False
    with Communicator.from_env() as comm:
        for arguments, error, words in [
            ((good, frozen), ValueError, "recvbuf is read-only"),
            ((np.zeros(8)[::2], good), ValueError, "sendbuf is not contiguous"),
            ((torch.zeros(2, 2).t(), torch.zeros(4)), ValueError, "sendbuf is not contiguous"),
            ((good, np.zeros(3)), ValueError, "recvbuf has 3 elements, and this call needs 4"),
            ((good, np.zeros(4, np.int64)), ValueError, "type int64"),
            ((good.astype(">f8"), good), TypeError, "elements of >f8"),
            ((np.zeros(4, object), good), TypeError, "elements of object"),
            (([1.0], good), TypeError, "sendbuf is a list"),
            ((None, good), TypeError, "sendbuf is None"),
            ((good, good, 5), ValueError, "not a valid RedOp"),
            ((good, good, torch.distributed.ReduceOp.MAX), TypeError, "not one of goccl's"),
            ((good, Immutable(good)), ValueError, "recvbuf is read-only"),
            ((np.ones(1, ml_dtypes.bfloat16), ml_dtypes.bfloat16(1)), ValueError, "recvbuf is read-only"),
            ((torch.tensor([2j]).conj().imag, torch.zeros(1)), ValueError, "negated view"),
            ((torch.ones(4, requires_grad=True), torch.zeros(4)), ValueError, "sendbuf .* require gradient"),
            ((good, good, goccl.SUM, 1), ValueError, "root 1 is not a rank"),
            ((good, good, goccl.SUM, 1 << 32), ValueError, "32 bits"),
        ]:
            with pytest.raises(error, match=words):
                comm.reduce(*arguments)
        comm.send(good, 0)
        with pytest.raises(ValueError, match="peer -1 is not a rank"):
            comm.recv(good, comm.rank - 1)
        comm.recv(good, 0)
        with pytest.raises(ValueError, match="not a valid CommShrinkFlag"):
            comm.shrink([], flag=7)
        comm.allreduce(frozen, good)
    with pytest.raises(ValueError, match="destroyed"):
        comm.allreduce(good, good)
    with pytest.raises(ValueError, match="128 bytes"):
        Communicator.init(1, 0, b"short")


def members(comm, own):
    with comm:
        found = np.zeros(comm.nranks, int)
        comm.allgather(np.array([own]), found)
        return found.tolist()


def test_split_shrink_and_grow():
    unique_id = goccl.get_unique_id()

    def body(comm):
        part = comm.split(None if comm.rank == 1 else 5, -comm.rank)
        assert members(part, comm.rank) == [2, 0] if part.is_valid else comm.rank == 1
        if comm.rank == 0:
            comm.abort()
            return members(Communicator().grow(3, unique_id, 2), 0)
        with pytest.raises(goccl.Error, match=r"rank 0 .* aborted"):
            comm.barrier()
        assert "aborted" in comm.get_last_error()
        assert "aborted" in str(comm.get_async_error())
        with comm.shrink(comm.failed_ranks(), flag=goccl.CommShrinkFlag.ABORT) as shrunk:
            assert shrunk.get_async_error() is None
            return members(shrunk.grow(3, unique_id if shrunk.rank == 1 else None), comm.rank)

    assert on_ranks(3, body) == [[1, 2, 0]] * 3


def launchers():
    yield [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--no-python",
    ]
    for name, flags in (("mpich", []), ("openmpi", ["--allow-run-as-root", "--oversubscribe"])):
        mpirun = Path.home() / f".cache/goccl/{name}/bin/mpirun"
        yield pytest.param(
            [mpirun, *flags, "-n", "2"],
            marks=pytest.mark.skipif(not mpirun.exists(), reason="`make peers` installs it"),
        )


@pytest.mark.parametrize("launcher", list(launchers()), ids=["torchrun", "MPICH", "Open MPI"])
def test_the_example_under_a_launcher_and_a_wrapper(launcher):
    command = [*launcher, "timeout", "100", sys.executable, ROOT / "examples/numpy_all_reduce.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (0, "2 ranks: [3. 3. 3. 3.]\n"), result.stderr


@pytest.mark.parametrize("wait", ["comm.recv(bytearray(1), 0)", "comm.init(2, 0, goccl.get_unique_id())"])
def test_ctrl_c_ends_a_wait_and_torch_is_not_needed(wait):
    program = f"""
import goccl, signal, sys
signal.signal(signal.SIGALRM, signal.default_int_handler)
comm = goccl.Communicator.from_env()
assert "torch" not in sys.modules
signal.setitimer(signal.ITIMER_REAL, 0.2)
{wait}
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == -signal.SIGINT and result.stderr.endswith("KeyboardInterrupt\n"), result.stderr


def test_the_glues_declarations_match_pythons(tmp_path):
    facts = "sizeof(Py_buffer), offsetof(Py_buffer, format), offsetof(Py_buffer, itemsize), sizeof(PyMethodDef), "
    facts += "METH_FASTCALL, PyBUF_WRITABLE, PyBUF_FORMAT, PyBUF_C_CONTIGUOUS"
    compiled = []
    for header in (Path(sysconfig.get_path("include"), "Python.h"), ROOT / "python/glue/stable_abi.h"):
        source = f'#include "{header}"\n#include <stddef.h>\nlong facts[] = {{{facts}}};'
        command = [os.environ.get("CC", "cc"), "-S", "-xc", "-o", "-", "-"]
        text = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
        compiled.append(text[text.index("facts:") :].splitlines()[:9])
    assert compiled[0] == compiled[1]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_puts_signals_and_suspension(wrap):
    def body(comm):
        memory, peer = np.zeros(6, np.int16), 1 - comm.rank
        window = comm.register_window(wrap(memory), goccl.WindowFlag.COLL_SYMMETRIC)
        assert (window.size, window.user_ptr) == (12, memory.ctypes.data)
        for offset in (-1, 5, 2**62, 2**70):
            with pytest.raises(ValueError, match=r"outside the window|bits"):
                comm.put_signal(wrap(np.ones(2, np.int16)), peer, window, offset)
        with pytest.raises(ValueError, match="op_count"):
            comm.wait_signal(goccl.WaitSignalDesc(peer, 0))
        with pytest.raises(ValueError, match="read-only"):
            comm.register_window(b"text")
        comm.put_signal(wrap(np.full(2, 5 + comm.rank, np.int16)), peer, window, 3)
        comm.suspend()
        assert comm.get_mem_stat(goccl.NcclCommMemStat.GPU_MEM_SUSPENDED) == 1
        comm.resume()
        goccl.group_start()
        comm.wait_signal([goccl.WaitSignalDesc(peer, signal_index=3)])
        comm.signal(peer, 3)
        goccl.group_end()
        comm.wait_signal(goccl.WaitSignalDesc(peer))
        assert memory.tolist() == [0, 0, 0, 5 + peer, 5 + peer, 0]
        comm.close_all_resources()
        assert not window.is_valid
        with pytest.raises(ValueError, match="destroyed"):
            comm.put_signal(memory, peer, window)

    on_ranks(2, body)


def test_a_signal_with_no_stream_stays_on_the_host_while_a_host_window_is_open(monkeypatch):
    """The second window only says that it is CUDA memory, so a wait on a stream is refused."""
    memory, register = np.zeros(1), goccl._resources.Window.__init__

    def as_cuda(window, *arguments):
        register(window, *arguments)
        window._memory = window._memory._replace(cuda=True)

    with Communicator.init(1, 0, goccl.get_unique_id()) as comm:
        on_host = comm.register_window(memory)
        monkeypatch.setattr(goccl._resources.Window, "__init__", as_cuda)
        comm.register_window(np.zeros(1))
        comm.put_signal(np.ones(1), 0, on_host)
        comm.wait_signal(goccl.WaitSignalDesc(0))
        assert memory[0] == 1
        on_host.close()
        with pytest.raises(goccl.Error, match="on a CUDA stream"):
            comm.signal(0)


def test_one_thread_drives_every_rank():
    comms, values = Communicator.init_all(3), [np.full(2, rank) for rank in range(3)]
    with goccl.group():
        for comm, own in zip(comms, values, strict=True):
            comm.allreduce(own, own)
    np.testing.assert_array_equal(values, 3)
    for comm in comms:
        comm.finalize()
    comms[0].initialize(1, 0, goccl.get_unique_id())
    with comms[0] as alone:
        assert alone.nranks == 1


def test_the_halo_exchange():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output([*launcher, *local, ROOT / "examples/halo_exchange.py"], text=True, timeout=120)
    assert printed.count("the same as one process") == 3


def test_ctrl_c_ends_a_destroy_that_waits_for_a_peer():
    program = """
import goccl, signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
sender, absent = goccl.Communicator.init_all(2)
sender.send(b"never received", 1)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    sender.destroy()
except KeyboardInterrupt:
    print(sender.is_valid)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert result.stdout == "False\n" and "has not matched" not in result.stderr, result.stderr


def test_nccl4pys_options_types_and_teams():
    config = goccl.NCCLConfig(blocking=False, comm_name="named", max_ctas=4, split_share=True)
    with pytest.raises(ValueError, match="negative"):
        Communicator.init(1, 0, goccl.get_unique_id(), goccl.NCCLConfig(min_ctas=-1))
    assert [(t.name, t.itemsize) for t in (goccl.HALF, goccl.UINT64, goccl.FLOAT8E5M2)] == [
        ("FLOAT16", 2),
        ("UINT64", 8),
        ("FLOAT8E5M2", 1),
    ]

    def body(parent):
        with parent.split(0, config=config) as comm:
            op, values = comm.create_pre_mul_sum(2**60 + 1, goccl.INT64), np.ones(1, np.int64)
            with pytest.raises(ValueError, match="made for INT64"):
                comm.allreduce(np.ones(1), np.ones(1), op)
            comm.allreduce(values, values, op)
            assert values[0] == 2**61 + 2
            assert comm.team_lsa == comm.team_world == goccl.NCCLTeam(2, comm.rank, 1)
            assert (comm.team_rail, comm.n_lsa_teams) == (goccl.NCCLTeam(1, 0, 2), 1)
            assert comm.team_rank_to_world(comm.team_rail, 0) == comm.team_rank_to_lsa(comm.team_rail, 0) == comm.rank
            assert not (comm.multimem_support or comm.gin_type or comm.railed_gin_type)
            with pytest.raises(ValueError, match="multimem"):
                comm.create_dev_comm(goccl.NCCLDevCommRequirements(lsa_multimem=True))
            with pytest.raises(ValueError, match="not CUDA memory"):
                comm.register_window(values).get_peer_device_pointer(0)

    on_ranks(2, body)


def test_an_exception_drops_only_its_own_blocks_calls():
    kept, dropped = np.zeros(1), np.zeros(1)
    with Communicator.from_env() as comm, goccl.group():
        comm.allreduce(np.ones(1), kept)
        with pytest.raises(KeyError), goccl.group():
            comm.allreduce(np.ones(1), dropped)
            raise KeyError
    assert (kept[0], dropped[0]) == (1, 0)


def test_ids_and_revoke_take_nccl4pys_arguments():
    assert bytes(goccl.get_unique_id(empty=True)) == bytes(128)
    for wrap in (lambda made: [made, goccl.get_unique_id()], lambda made: bytearray(bytes(made))):
        with Communicator.init(1, 0, wrap(goccl.get_unique_id())) as comm:
            with pytest.raises(ValueError, match="flags"):
                comm.revoke(1)
            with pytest.raises(ValueError, match="only a newcomer"):
                comm.grow(1, goccl.get_unique_id(), 0)
            comm.barrier()
            comm.revoke(flags=0)
            with pytest.raises(goccl.Error, match="revoked"):
                comm.barrier()
    with pytest.raises(ValueError, match="empty"):
        Communicator.init(1, 0, [])
    with pytest.raises(TypeError):
        goccl.UniqueId.from_bytes(128)


def test_what_methods_return_can_be_named():
    with Communicator.from_env() as comm:
        assert type(comm.register_window(np.zeros(1))) is goccl.RegisteredWindowHandle
        assert type(comm.register_buffer(np.zeros(1))) is goccl.RegisteredBufferHandle
        assert type(comm.create_pre_mul_sum(2)) is goccl.CustomRedOp
        assert {"DevCommResource", "CustomRedOp"} <= set(goccl.__all__)


def test_a_prepared_process_holds_no_file_of_its_control_group():
    """Another host or container would not have that file, which a restore must open again."""
    program = """
import goccl, pathlib
comm = goccl.Communicator.from_env()
goccl.checkpoint.prepare()
print([link.resolve() for link in pathlib.Path("/proc/self/fd").iterdir()])
"""
    assert "cgroup" not in subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
