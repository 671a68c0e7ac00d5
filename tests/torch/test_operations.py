"""Every operation, against values that are worked out without goccl."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from harness import noise, ordered_sum, same

pytestmark = [
    pytest.mark.ranks(1, 2, 3, 5),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

# Empty, tiny, and enough for many slots with an odd tail.
COUNTS = (0, 1, 7, 150_001)


def forms():
    """Each count, with a function that makes a blocking call or an asynchronous one."""

    def blocking(operation, *arguments, **options):
        operation(*arguments, **options)

    def waited(operation, *arguments, **options):
        operation(*arguments, async_op=True, **options).wait()

    return [(call, count) for call in (blocking, waited) for count in COUNTS]


def part(source, target, count):
    """Whole numbers that tell their source, target and place."""
    return torch.arange(count, dtype=torch.float32) + 1000 * source + 100 * target


def blank(count, device):
    return torch.full((count,), -1.0, device=device)


def test_all_reduce(rank, size, device):
    for call, count in forms():
        tensor = noise(rank, count).to(device)
        call(dist.all_reduce, tensor)
        same(tensor, ordered_sum([noise(r, count) for r in range(size)]))


def test_operators(rank, size, device):
    values = [torch.tensor([r + 2, 9 - 2 * r, -3, 12 + r]) for r in range(size)]
    exact = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
    exact |= {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    bitwise = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.int16, torch.int32, torch.int64]
    for operators, dtypes in ((exact, floats + integers), (bitwise, [torch.uint8, *integers])):
        for op, combine in operators.items():
            for dtype in dtypes:
                tensor = values[rank].to(device, dtype, copy=True)
                dist.all_reduce(tensor, op)
                same(tensor, functools.reduce(combine, values).to(dtype))
    tensor = values[rank].to(device, torch.float64)
    dist.all_reduce(tensor, ReduceOp.AVG)
    same(tensor, [total / size for total in sum(values).tolist()])


def test_premul_sum(rank, size, device):
    expected = ordered_sum([noise(r, 9) * (0.3 + r) for r in range(size)])
    for factor in (0.3 + rank, torch.tensor([0.3 + rank], device=device)):
        tensor = noise(rank, 9).to(device)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        same(tensor, expected)


def test_broadcast(rank, size, device):
    for call, count in forms():
        root = count % size
        tensor = part(rank, 0, count).to(device)
        call(dist.broadcast, tensor, root)
        same(tensor, part(root, 0, count))


def test_reduce_changes_only_the_root(rank, size, device):
    for call, count in forms():
        root = count % size
        tensor = noise(rank, count).to(device)
        call(dist.reduce, tensor, root)
        same(tensor, ordered_sum([noise(r, count) for r in range(size)]) if rank == root else noise(rank, count))


def test_all_gather(rank, size, device):
    for call, count in forms():
        expected = torch.cat([part(r, 0, count) for r in range(size)])
        mine = part(rank, 0, count).to(device)

        outputs = [blank(count, device) for _ in range(size)]
        call(dist.all_gather, outputs, mine)
        same(torch.cat(outputs), expected)

        output = blank(count * size, device)
        call(dist.all_gather_into_tensor, output, mine)
        same(output, expected)

        output = blank(count * size, device)
        call(dist.all_gather_into_tensor, output, output[rank * count : (rank + 1) * count].copy_(mine))
        same(output, expected)


def test_uneven_all_gather(rank, size, device):
    counts = [1, 3, 0, 70_000, 2][:size]
    outputs = [blank(count, device) for count in counts]
    dist.all_gather(outputs, part(rank, 0, counts[rank]).to(device))
    for source, output in enumerate(outputs):
        same(output, part(source, 0, counts[source]))


def test_reduce_scatter(rank, size, device):
    for call, count in forms():
        expected = ordered_sum([noise(r, size, count)[rank] for r in range(size)])
        mine = noise(rank, size, count).to(device)

        output = blank(count, device)
        call(dist.reduce_scatter, output, [row.clone() for row in mine])
        same(output, expected)

        output = blank(count, device)
        call(dist.reduce_scatter_tensor, output, mine.flatten())
        same(output, expected)
        same(mine, noise(rank, size, count))

        call(dist.reduce_scatter_tensor, mine[rank], mine.flatten())
        same(mine[rank], expected)


def test_uneven_reduce_scatter(rank, size, device):
    counts = [2, 0, 70_000, 1, 5][:size]
    output = blank(counts[rank], device)
    dist.reduce_scatter(output, [part(rank, target, count).to(device) for target, count in enumerate(counts)])
    same(output, sum(part(source, rank, counts[rank]) for source in range(size)))


def test_gather_and_scatter(rank, size, device):
    for call, count in forms():
        root = count % size
        outputs = [blank(count, device) for _ in range(size)] if rank == root else None
        call(dist.gather, part(rank, root, count).to(device), outputs, root)
        for source, output in enumerate(outputs or []):
            same(output, part(source, root, count))

        inputs = [part(root, target, count).to(device) for target in range(size)] if rank == root else None
        output = blank(count, device)
        call(dist.scatter, output, inputs, root)
        same(output, part(root, rank, count))

    if hasattr(dist, "gather_single"):
        output = blank(3 * size, device)
        dist.gather_single(part(rank, 0, 3).to(device), output if rank == 0 else None, 0)
        same(output, torch.cat([part(r, 0, 3) for r in range(size)]) if rank == 0 else blank(3 * size, "cpu"))


def test_all_to_all(rank, size, device):
    for call, count in forms():
        expected = torch.cat([part(source, rank, count) for source in range(size)])
        inputs = [part(rank, target, count).to(device) for target in range(size)]

        outputs = [blank(count, device) for _ in range(size)]
        call(dist.all_to_all, outputs, inputs)
        same(torch.cat(outputs), expected)

        output = blank(count * size, device)
        call(dist.all_to_all_single, output, torch.cat(inputs))
        same(output, expected)


def test_uneven_all_to_all(rank, size, device):
    def rows(source, target):
        count = (2 * source + target + 1) % 4 * 5001
        return part(source, target, 3 * count).view(count, 3)

    sent = [rows(rank, target) for target in range(size)]
    expected = [rows(source, rank) for source in range(size)]
    output = torch.zeros_like(torch.cat(expected), device=device)
    dist.all_to_all_single(output, torch.cat(sent).to(device), list(map(len, expected)), list(map(len, sent)))
    same(output, torch.cat(expected))

    outputs = [torch.zeros_like(block, device=device) for block in expected]
    dist.all_to_all(outputs, [block.to(device) for block in sent])
    same(torch.cat(outputs), torch.cat(expected))


def test_coalesced(rank, size, device):
    def total(count, target=0):
        return sum(part(r, target, count) for r in range(size))

    tensors = [part(rank, 0, count).to(device) for count in COUNTS]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for count, tensor in zip(COUNTS, tensors, strict=True):
        same(tensor, total(count))

    outputs = [blank(count * size, device) for count in COUNTS]
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
        for count, output in zip(COUNTS, outputs, strict=True):
            dist.all_gather_into_tensor(output, part(rank, 0, count).to(device))
    manager.wait()
    for count, output in zip(COUNTS, outputs, strict=True):
        same(output, torch.cat([part(r, 0, count) for r in range(size)]))

    outputs = [blank(count, device) for count in COUNTS]
    with dist._coalescing_manager():
        for count, output in zip(COUNTS, outputs, strict=True):
            dist.reduce_scatter_tensor(output, torch.cat([part(rank, r, count) for r in range(size)]).to(device))
    for count, output in zip(COUNTS, outputs, strict=True):
        same(output, total(count, rank))

    lists = [[blank(count, device) for count in COUNTS] for _ in range(size)]
    dist.all_gather_coalesced(lists, [part(rank, 0, count).to(device) for count in COUNTS])
    for source, outputs in enumerate(lists):
        same(torch.cat(outputs), torch.cat([part(source, 0, count) for count in COUNTS]))


def test_sparse_all_reduce(rank, size, device):
    def sparse(r):
        rows = [[4, 0, 4], [], [0, 7], [1], [7, 2]][r]  # Unsorted, repeated and absent entries.
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, part(r, 1, 2 * len(rows)).view(-1, 2), (8, 2), check_invariants=True)

    expected = sum(sparse(r).to_dense() for r in range(size))
    tensor = sparse(rank).to(device)
    dist.all_reduce(tensor)
    same(tensor.to_dense(), expected)
    [result] = dist.all_reduce(sparse(rank).to(device), async_op=True).get_future().wait()
    same(result.to_dense(), expected)


def test_strided_tensors(rank, size, device):
    def matrix(r):
        return part(r, 0, 3 * size).view(size, 3)

    def with_column(column):
        expected = matrix(rank)
        expected[:, 1] = column
        return expected

    for call, _ in forms()[:: len(COUNTS)]:
        m = matrix(rank).to(device)
        call(dist.all_reduce, m[:, 1])
        same(m, with_column(sum(matrix(r)[:, 1] for r in range(size))))

        m = matrix(rank).to(device)
        call(dist.broadcast, m[:, 1], size - 1)
        same(m, with_column(matrix(size - 1)[:, 1]))

        m = matrix(rank).to(device)
        call(dist.all_to_all_single, m[:, 1], m[:, 0])
        same(m, with_column(torch.stack([matrix(r)[rank, 0] for r in range(size)])))

        columns = torch.zeros(2, size, device=device)
        call(dist.all_gather, list(columns.unbind(1)), torch.tensor(float(rank), device=device).expand(2))
        same(columns, [list(range(size))] * 2)

    # Ranks may lay out one tensor differently, and it may be a parameter.
    values = part(0, 0, 6).view(2, 3).to(device)
    weight = torch.nn.Parameter(values.t().contiguous().t() if rank % 2 else values.clone())
    dist.all_reduce(weight)
    same(weight.detach(), values * size)


def test_types_that_are_only_moved(rank, size, device):
    for dtype in (torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.bool, torch.complex64):
        output = torch.zeros(8 * size, dtype=torch.uint8, device=device)
        mine = torch.full((8,), (rank + 1) % 2, dtype=torch.uint8, device=device)
        dist.all_gather_into_tensor(output.view(dtype), mine.view(dtype))
        same(output, [(r + 1) % 2 for r in range(size) for _ in range(8)])


def test_objects(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * r} for r in range(size)]

    shared = [("from", rank)]
    dist.broadcast_object_list(shared, size - 1)
    assert shared == [("from", size - 1)]

    mine = [None]
    dist.scatter_object_list(mine, [[r] * r for r in range(size)] if rank == 0 else None, 0)
    assert mine == [[rank] * rank]
