"""NCCL's rules on CUDA memory, through the drop-in's own functions. torch only provides memory, streams and graphs."""

import contextlib
import ctypes
import functools
import struct

import pytest
import torch

import goccl
from harness import GPU_PATHS, Job, same

pytestmark = pytest.mark.gpu

RANKS, FLOAT32, SUM, INVALID_USAGE = 3, 7, 0, 5


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


@functools.cache
def library():
    loaded = ctypes.CDLL(goccl.library_path())
    loaded.ncclGetLastError.restype = ctypes.c_char_p
    return loaded


def attempt(name, *arguments):
    def translate(value):
        if isinstance(value, torch.Tensor | torch.cuda.Stream):
            return ctypes.c_void_p(value.data_ptr() if isinstance(value, torch.Tensor) else value.cuda_stream)
        return ctypes.c_long(value) if isinstance(value, int) else value

    return getattr(library(), f"nccl{name}")(*map(translate, arguments))


def nccl(name, *arguments):
    assert attempt(name, *arguments) == 0, library().ncclGetLastError(None)


@contextlib.contextmanager
def group():
    nccl("GroupStart")
    yield
    nccl("GroupEnd")


def full(value, count=70_001):
    return torch.full((count,), float(value), device="cuda")


def holds(tensor, *values):
    same(tensor.view(len(values), -1).unique(dim=1).flatten(), values)


def all_reduce(tensor, comm, stream=None, op=SUM):
    nccl("AllReduce", tensor, tensor, tensor.numel(), FLOAT32, op, comm, stream or torch.cuda.current_stream())


def new_id(rank):
    made = UniqueId()
    nccl("GetUniqueId", ctypes.byref(made))
    return bytes(made)


def with_a_communicator(rank, body, unique_id):
    holds(full(1) + 1, 2)  # Loading a kernel may wait for the GPU.
    comm, stream = ctypes.c_void_p(), torch.cuda.Stream()
    nccl("CommInitRank", ctypes.byref(comm), RANKS, UniqueId.from_buffer_copy(unique_id), rank)
    with torch.cuda.stream(stream):
        body(rank, comm, stream)
    torch.cuda.synchronize()
    nccl("CommDestroy", comm)


def in_place_forms_and_null_on_non_roots(rank, comm, stream):
    whole, count = full(0, RANKS * 1000), 1000
    own = whole.view(RANKS, -1)[rank].fill_(rank + 1)
    nccl("AllGather", own, whole, count, FLOAT32, comm, stream)
    holds(whole, 1, 2, 3)
    nccl("ReduceScatter", whole, own, count, FLOAT32, SUM, comm, stream)
    holds(own, 3 * (rank + 1))
    nccl("Gather", own, whole if rank == 1 else None, count, FLOAT32, 1, comm, stream)
    nccl("Broadcast", whole if rank == 1 else None, whole, whole.numel(), FLOAT32, 1, comm, stream)
    holds(whole, 3, 6, 9)
    nccl("AlltoAll", whole, whole, count, FLOAT32, comm, stream)
    holds(whole, 3 * (rank + 1))
    nccl("Reduce", whole, whole if rank == 2 else None, whole.numel(), FLOAT32, SUM, 2, comm, stream)
    nccl("Scatter", whole if rank == 2 else None, own, count, FLOAT32, 2, comm, stream)
    holds(own, 18)


def a_replay_reads_the_device_scalar_afresh(rank, comm, stream):
    data, eager, scalar, op = full(0), full(0), full(0, 1), ctypes.c_int()
    nccl("RedOpCreatePreMulSum", ctypes.byref(op), scalar, FLOAT32, 0, comm)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        all_reduce(data, comm, op=op)
    nccl("RedOpDestroy", op, comm)
    for replay in range(50):
        scalar.fill_(rank + replay)
        data.fill_(2)
        graph.replay()
        all_reduce(eager.fill_(replay), comm)
        holds(torch.cat([data, eager]), 6 * replay + 6, 3 * replay)


def a_group_sends_to_every_rank_and_itself(rank, comm, stream):
    sent, received = full(rank), full(-1, RANKS * 70_001)
    with group():
        for peer, part in enumerate(received.view(RANKS, -1)):
            nccl("Recv", part, part.numel(), FLOAT32, peer, comm, stream)
            nccl("Send", sent, sent.numel(), FLOAT32, peer, comm, stream)
    holds(received, 0, 1, 2)


def a_group_is_one_operation_on_all_its_streams(rank, comm, stream):
    first, second, other = full(0), full(2), torch.cuda.Stream()
    all_reduce(first, comm)
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        torch.cuda._sleep(100_000_000)
        first.fill_(1)
    with group():
        all_reduce(first, comm, stream)
        all_reduce(second, comm, other)
    holds(second, 6)
    holds(first, 3)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        nccl("GroupStart")
        all_reduce(first, comm, stream)
        all_reduce(second, comm, other)
        assert attempt("GroupEnd") == INVALID_USAGE
        other.wait_stream(stream)
        with group():
            all_reduce(first, comm, other)
            all_reduce(second, comm, stream)
        stream.wait_stream(other)
    graph.replay()
    holds(torch.cat([first, second]), 9, 18)


def allocated_memory_serves_a_split(rank, comm, stream):
    memory, handle, child, data = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), full(rank + 1)
    nccl("MemAlloc", ctypes.byref(memory), data.nbytes)
    nccl("CommSplit", comm, rank % 2, -rank, ctypes.byref(child), None)
    nccl("CommRegister", child, memory, data.nbytes, ctypes.byref(handle))
    nccl("AllReduce", data, memory, data.numel(), FLOAT32, SUM, child, stream)
    nccl("AllReduce", memory, data, data.numel(), FLOAT32, SUM, comm, stream)
    holds(data, 4 + 2 + 4)
    nccl("CommDeregister", child, handle)
    nccl("CommDestroy", child)
    nccl("MemFree", memory)


def one_thread_drives_several_ranks(rank):
    comms, data = (ctypes.c_void_p * 4)(), [full(each) for each in range(4)]
    nccl("CommInitAll", comms, 4, (ctypes.c_int * 4)())
    torch.cuda.synchronize()
    with group():
        for comm, tensor in zip(comms, data, strict=True):
            all_reduce(tensor, comm, torch.cuda.Stream())
    torch.cuda.synchronize()
    holds(torch.cat(data), 6)
    for comm in comms:
        nccl("CommDestroy", comm)


def a_config_bounds_the_channels(rank, unique_id, fewest, most):
    magic, version, unset = 0xCAFEBEEF, 21700, -(2**31)
    config = struct.pack("NIIiiiiP", 40, magic, version, unset, unset, fewest, most, 0)
    comm, data = ctypes.c_void_p(), full(rank + 1)
    nccl("CommInitRankConfig", ctypes.byref(comm), 2, UniqueId.from_buffer_copy(unique_id), rank, config)
    all_reduce(data, comm)
    holds(data, 3)
    nccl("CommDestroy", comm)


@pytest.fixture(scope="module", params=GPU_PATHS)
def job(request):
    with Job(RANKS, env=GPU_PATHS[request.param], joined=False) as made:
        yield made


@pytest.mark.parametrize(
    "body",
    [
        in_place_forms_and_null_on_non_roots,
        a_replay_reads_the_device_scalar_afresh,
        a_group_sends_to_every_rank_and_itself,
        a_group_is_one_operation_on_all_its_streams,
        allocated_memory_serves_a_split,
    ],
)
def test_rule(job, body):
    job.run(with_a_communicator, body=body, unique_id=job.run(new_id, [0])[0])


def test_one_thread_drives_several_ranks():
    with Job(1, joined=False) as alone:
        alone.run(one_thread_drives_several_ranks)


def test_a_config_bounds_the_channels(tmp_path):
    log = tmp_path / "log"
    # Over host memory the default is 16 channels, so each of the bounds below must move it.
    env = {"GOCCL_PEER_KERNELS": "1", "NCCL_P2P_DISABLE": "1", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{log}.%p"}
    with Job(2, env=env, joined=False) as pair:
        for fewest, most, channels in [(1, 5, 5), (37, 64, 37)]:
            pair.run(a_config_bounds_the_channels, unique_id=pair.run(new_id, [0])[0], fewest=fewest, most=most)
            assert sum(f"channels={channels} " in file.read_text() for file in tmp_path.glob("log.*")) == 2
