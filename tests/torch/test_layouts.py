"""A tensor's layout never changes what a program computes."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from harness import refused, same

pytestmark = pytest.mark.ranks(2)


def channels_last(device):
    return torch.ones(2, 2, 2, 2, device=device).contiguous(memory_format=torch.channels_last)


def holds(tensor, value):
    same(tensor, torch.full(tensor.shape, value, dtype=tensor.dtype))


@pytest.fixture(params=[0, 1], ids=["0 is late", "1 is late"])
def late(request):
    """The rank that comes late, so that the other's calls are all pending."""
    return request.param


def arrive(rank, late, device):
    dist.all_reduce(torch.ones(1, device=device))  # A group's first CUDA call may wait for the peers.
    dist.barrier()
    if rank == late:
        time.sleep(0.02)


def test_a_barrier_follows_an_asynchronous_call(rank, late, device):
    tensor = channels_last(device)
    arrive(rank, late, device)
    work = dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    holds(tensor, 2)
    tensor.add_(1)
    work.wait()  # It must not write its result again.
    holds(tensor, 3)


def test_waiting_for_the_last_call_waits_for_all(rank, late, device):
    tensors = [channels_last(device) for _ in range(3)]
    arrive(rank, late, device)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    works[-1].wait()
    for tensor in tensors:
        holds(tensor, 2)


def test_a_call_reads_what_the_one_before_wrote(rank, late, device):
    tensor = channels_last(device)
    arrive(rank, late, device)
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(2)]:
        work.wait()
    holds(tensor, 4)


@pytest.mark.parametrize("strided", ["first", "second"])
def test_a_blocking_call_follows_one_on_another_view(rank, late, device, strided):
    matrix = torch.ones(64, 64, device=device)
    first, second = (matrix.t(), matrix) if strided == "first" else (matrix, matrix.t())
    arrive(rank, late, device)
    work = dist.all_reduce(first, async_op=True)
    dist.all_reduce(second)
    holds(matrix, 4)
    work.wait()
    holds(matrix, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("strided", ["first", "second"])
def test_blocking_calls_on_two_streams(strided):
    matrix = torch.ones(2048, 2048, device="cuda")
    views = (matrix.t(), matrix) if strided == "first" else (matrix, matrix.t())
    for _ in range(2):  # The first time, loading the kernels may wait for the GPU.
        matrix.fill_(1)
        torch.cuda.synchronize()
        for view in views:
            with torch.cuda.stream(torch.cuda.Stream()):
                if view is views[0]:
                    torch.cuda._sleep(60_000_000)
                dist.all_reduce(view)
        torch.cuda.synchronize()
        holds(matrix, 4)


def test_a_result_arrives_with_no_call_of_the_programs(rank):
    reduced, received = channels_last("cpu"), channels_last("cpu")
    works = [dist.all_reduce(reduced, async_op=True), dist.irecv(received, 1 - rank)]
    dist.send(channels_last("cpu") * 5, 1 - rank)
    while not ((reduced == 2).all() and (received == 5).all()):  # The harness has the time limit.
        time.sleep(0.002)
    for work in works:
        work.wait()


def test_the_later_of_two_messages_stays(rank):
    tensor = channels_last("cpu")
    if rank == 1:
        for value in (5, 6):
            dist.send(tensor * value, 0)
        return
    for work in reversed([dist.irecv(tensor, 1) for _ in range(2)]):
        work.wait()
        holds(tensor, 6)


def test_a_tensor_may_be_reshaped_before_its_batch_starts(device):
    matrix = torch.ones(3, 4, device=device)
    column = matrix[:, 1:2]
    dist.group.WORLD._start_coalescing(torch.device(device))
    dist.all_reduce(column)
    column.as_strided_((3, 4), (4, 1), 0)
    dist.group.WORLD._end_coalescing(torch.device(device)).wait()
    same(matrix, [[1, 2, 1, 1]] * 3)


def test_a_failed_call_leaves_its_tensor_alone(rank):
    group = dist.new_group()
    tensor = channels_last("cpu")
    if rank == 0:
        work = dist.broadcast(tensor, 1, group, async_op=True)
        group.abort()
        with refused("abort"):
            work.wait()
        holds(tensor, 1)
    dist.barrier()
    group.abort()
    dist.destroy_process_group(group)


def test_a_view_without_its_storage_is_refused(device):
    tensor = channels_last(device)
    tensor.untyped_storage().resize_(60)
    with refused("storage of only 60 bytes"):
        dist.all_reduce(tensor)


@pytest.mark.parametrize("async_op", [False, True])
def test_lazily_negated_and_conjugated_tensors(rank, device, async_op):
    backend = dist.group.WORLD._get_backend(torch.device(device))
    values = torch.tensor([1 + 2j, 3 - 4j], device=device)
    for lazily in (torch.conj, torch._neg_view, lambda z: torch._neg_view(z.conj()), lambda z: z.conj().imag):
        expected = lazily(values).clone()
        tensor = lazily(values.clone()) if rank == 0 else expected.clone()
        options = dist.AllreduceOptions()
        options.asyncOp = async_op
        work = backend.allreduce([tensor], options)
        if work:
            work.wait()
        same(tensor.clone(), 2 * expected)


LAZY_VIEWS = {
    "negated": lambda values: torch.complex(values, -values).conj().imag,
    "conjugated": lambda values: (values * (1 + 2j)).conj(),
    "both": lambda values: torch._neg_view((values * (1 + 2j)).conj()),
}


def calls_with_outputs(group, rank):
    """Each takes an output and an input of two rows. dist's own functions refuse conjugated views."""
    functional, name = torch.ops._c10d_functional, group.group_name

    def exchange(receive):
        return lambda out, given: (receive(out) if rank == 0 else group.send([given], 0, 0)).wait()

    def rooted(tensor):
        return [list(tensor)] if rank == 0 else []

    return {
        "allreduce": lambda out, _: group.allreduce([out]).wait(),
        "allreduce_coalesced": lambda out, _: group.allreduce_coalesced(list(out)).wait(),
        "broadcast": lambda out, _: group.broadcast([out]).wait(),
        "reduce": lambda out, _: group.reduce([out]).wait(),
        "allgather": lambda out, given: group.allgather([list(out)], [given[0]]).wait(),
        "allgather_base": lambda out, given: group._allgather_base(out, given[0]).wait(),
        "allgather_coalesced": lambda out, given: group.allgather_into_tensor_coalesced([out], [given[0]]).wait(),
        "gather": lambda out, given: group.gather(rooted(out), [given[0]]).wait(),
        "scatter": lambda out, given: group.scatter([out[0]], rooted(given)).wait(),
        "reduce_scatter": lambda out, given: group.reduce_scatter([out[0]], [list(given)]).wait(),
        "reduce_scatter_base": lambda out, given: group._reduce_scatter_base(out[0], given).wait(),
        "reduce_scatter_coalesced": lambda out, given: group.reduce_scatter_tensor_coalesced([out[0]], [given]).wait(),
        "alltoall": lambda out, given: group.alltoall(list(out), list(given)).wait(),
        "alltoall_base": lambda out, given: group.alltoall_base(out, given, [], []).wait(),
        "recv_anysource": exchange(lambda out: group.recv_anysource([out], 0)),
        "recv": exchange(lambda out: group.recv([out], 1, 0)),
        "functional broadcast": lambda out, _: functional.wait_tensor(functional.broadcast_(out, 0, name)),
        "functional allgather": lambda out, given: functional.wait_tensor(
            functional.all_gather_into_tensor_out(given[:1], 2, name, out=out)
        ),
    }


@pytest.mark.parametrize("view", LAZY_VIEWS)
def test_a_lazy_view_gets_the_result_of_every_operator(rank, device, view):
    values = torch.arange(1.0, 7.0, device=device).view(2, 3) + 10 * rank
    for name, call in calls_with_outputs(dist.group.WORLD, rank).items():
        if name == "recv_anysource" and device != "cpu":
            continue
        output, given = LAZY_VIEWS[view](values), LAZY_VIEWS[view](100 * values)
        if name.startswith("functional"):  # torch refuses a conjugated output in some.
            output = output.resolve_conj()
        expected = output.clone()
        call(expected, given.clone())
        call(output, given)
        assert torch.equal(output.clone(), expected), name


@pytest.mark.parametrize("async_op", [False, True])
def test_an_all_reduce_of_a_negated_view(rank, late, device, async_op):
    view = torch.full((2,), 1j, device=device).conj().imag
    arrive(rank, late, device)
    work = dist.all_reduce(view, async_op=async_op)
    if work:
        work.wait()
    holds(view.clone(), -2)
    functional = torch.ops._c10d_functional
    arrive(rank, late, device)
    holds(functional.wait_tensor(functional.all_reduce_(view, "sum", dist.group.WORLD.group_name)), -4)
    holds(view.clone(), -4)


def test_a_functional_all_reduce_of_a_conjugated_view(device):
    view = torch.full((2,), 1j, device=device).conj()
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_reduce_(view, "sum", dist.group.WORLD.group_name))
    holds(view.clone(), -2j)


def test_another_backend_still_gets_a_copy_of_a_lazy_view(rank):
    """Gloo reads memory as it lies, so the view itself would reach the peer with the wrong sign."""
    group = dist.new_group(backend="gloo")
    view = torch._neg_view(torch.ones(2))
    gathered = [torch.zeros(2), torch.zeros(2)]
    dist.all_gather(gathered, view, group)
    holds(torch.stack(gathered), -1)
    dist.all_reduce(view, group=group)
    holds(view.clone(), -1)
    dist.destroy_process_group(group)


def test_sparse_calls_follow_earlier_ones(rank, late, device):
    values = torch.ones(2, 3, device=device).t()
    indices = torch.tensor([[rank, 3, 3]], device=device)
    tensor = torch.sparse_coo_tensor(indices, values, (4, 2), check_invariants=True)
    assert tensor._values().data_ptr() == values.data_ptr()
    arrive(rank, late, device)
    works = [dist.all_reduce(each, async_op=True) for each in (values, tensor, tensor)]
    works[-1].wait()
    same(tensor.to_dense(), [[4, 4], [4, 4], [0, 0], [16, 16]])


def test_a_batch_refuses_one_sparse_tensor_twice(device):
    tensor = torch.ones(2, device=device).to_sparse()
    dist.group.WORLD._start_coalescing(torch.device(device))
    dist.all_reduce(tensor)
    with refused("sparse tensor twice"):
        dist.all_reduce(tensor)


# Random programs. A program's memory is a few arrays of size x size x width elements, and its operands are views of
# them. So a call often uses memory that a pending one uses too, or writes memory that it also reads.

ARRAYS = 3


def whole(memory, operand):
    array, axis, _ = operand
    return memory[array].transpose(0, axis)


def block(memory, operand):
    return whole(memory, operand)[operand[2]]


def issue(kind, memory, source, target, root, async_op):
    """Makes one collective."""
    is_root = dist.get_rank() == root
    inputs, outputs = whole(memory, source), whole(memory, target)
    piece, place = block(memory, source), block(memory, target)
    function, *arguments = {
        "all_reduce": (dist.all_reduce, outputs),
        "all_reduce a block": (dist.all_reduce, place),
        "reduce": (dist.reduce, outputs, root),
        "broadcast": (dist.broadcast, place, root),
        "all_gather": (dist.all_gather_into_tensor, outputs, piece),
        "all_gather a list": (dist.all_gather, list(outputs), piece),
        "gather": (dist.gather, piece, list(outputs) if is_root else None, root),
        "scatter": (dist.scatter, place, list(inputs) if is_root else None, root),
        "reduce_scatter": (dist.reduce_scatter_tensor, place, inputs),
        "reduce_scatter a list": (dist.reduce_scatter, place, list(inputs)),
        "all_to_all": (dist.all_to_all_single, outputs, inputs),
        "all_to_all with splits": (dist.all_to_all_single, outputs, inputs, [1] * len(inputs), [1] * len(inputs)),
        "all_to_all a list": (dist.all_to_all, list(outputs), list(inputs)),
    }[kind]
    return function(*arguments, async_op=async_op)


KINDS = (
    *(
        "all_reduce",
        "all_reduce a block",
        "reduce",
        "broadcast",
        "all_gather",
        "all_gather a list",
        "gather",
        "scatter",
    ),
    *("reduce_scatter", "reduce_scatter a list", "all_to_all", "all_to_all with splits", "all_to_all a list"),
)


def simulate(kind, memories, source, target, root):
    """Does to every rank's memory what the call should, without goccl."""
    inputs = torch.stack([whole(memory, source) for memory in memories])
    outputs = torch.stack([whole(memory, target) for memory in memories])
    for rank, memory in enumerate(memories):
        operation = kind.split()[0]
        if kind == "all_reduce a block":
            block(memory, target).copy_(outputs.sum(0)[target[2]])
        elif operation == "all_reduce" or (operation == "reduce" and rank == root):
            whole(memory, target).copy_(outputs.sum(0))
        elif operation == "broadcast":
            block(memory, target).copy_(outputs[root, target[2]])
        elif operation == "all_gather" or (operation == "gather" and rank == root):
            whole(memory, target).copy_(inputs[:, source[2]])
        elif operation == "scatter":
            block(memory, target).copy_(inputs[root, rank])
        elif operation == "reduce_scatter":
            block(memory, target).copy_(inputs.sum(0)[rank])
        elif operation == "all_to_all":
            whole(memory, target).copy_(inputs[:, rank])
        elif operation == "ring":
            whole(memory, target).copy_(inputs[rank - 1])


def laid_out(values, rng):
    """A copy with its axes in any order, and perhaps with gaps."""
    order = rng.sample(range(3), 3) if rng.random() < 0.6 else [0, 1, 2]
    steps = [rng.choice([1, 1, 2]) for _ in order]
    room = values.new_empty([values.size(axis) * step for axis, step in zip(order, steps, strict=True)])
    view = room[:: steps[0], :: steps[1], :: steps[2]].permute([order.index(axis) for axis in range(3)])
    return view.copy_(values)


def run_program(seed, device, lay_out):
    """Runs the seed's program, and compares this rank's memory with the simulation wherever the program may read it."""
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    rng = random.Random(seed)
    width = rng.choice([1, 3, 3, 5000])
    dtype = rng.choice([torch.uint8, torch.int32, torch.int64])  # Their sums are exact, and wrap around.
    generator = torch.Generator().manual_seed(seed)
    memories = torch.randint(100, (size, ARRAYS, size, size, width), generator=generator, dtype=dtype)
    memory = [lay_out(array.to(device, copy=True)) for array in memories[rank]]
    works = []

    def operand(array=None):
        return rng.randrange(ARRAYS) if array is None else array, rng.randrange(2), rng.randrange(size)

    def collective(async_op):
        kind, source, target, root = rng.choice(KINDS), operand(), operand(), rng.randrange(size)
        simulate(kind, memories, source, target, root)
        return issue(kind, memory, source, target, root, async_op)

    def check():
        assert torch.equal(torch.stack(memory).cpu(), memories[rank]), f"seed {seed}"

    for _ in range(3):
        for _ in range(rng.randint(1, 5)):
            form = rng.choice(["blocking", "asynchronous", "asynchronous", "batch"])
            if form == "batch":
                group._start_coalescing(torch.device(device))
                for _ in range(3):
                    collective(async_op=True)
                last = group._end_coalescing(torch.device(device))
            else:
                last = collective(async_op=form == "asynchronous")
            if last and rng.random() < 0.7:  # The others are dropped.
                works.append(last)
        if rng.random() < 0.3:
            dist.barrier()
        elif last:
            last.wait()
        check()

        source, target = map(operand, rng.sample(range(ARRAYS), 2))
        simulate("ring", memories, source, target, None)
        ring = [
            dist.P2POp(dist.irecv, whole(memory, target), (rank - 1) % size),
            dist.P2POp(dist.isend, whole(memory, source), (rank + 1) % size),
        ]
        batched = rng.random() < 0.5
        for work in dist.batch_isend_irecv(ring) if batched else [op.op(op.tensor, op.peer) for op in ring]:
            work.wait()
        for array in (memories, *memory):
            array.add_(1)

    for work in reversed(works):  # They have all ended, so this must change nothing.
        work.wait()
    check()
    return torch.stack(memory)


@pytest.mark.ranks(2, 3)
def test_random_programs_on_random_layouts(rank, device):
    for seed in range(25):
        layouts = random.Random(1000 * seed + rank)  # Ranks may lay out one tensor differently.
        scattered = run_program(seed, device, lambda values, layouts=layouts: laid_out(values, layouts))
        same(scattered, run_program(seed, device, lambda values: values))
