"""The promised arithmetic: one order, one rounding, the same bits everywhere."""

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from harness import noise, ordered_sum, same, same_bits

NAN = float("nan")


def case(name, dtype, op, inputs, expected):
    return pytest.param(dtype, op, inputs, expected, id=name)


def check(rank, device, dtype, op, inputs, expected):
    tensor = torch.tensor(inputs[rank], dtype=dtype).to(device)
    dist.all_reduce(tensor, getattr(ReduceOp, op))
    same_bits(tensor.reshape(-1), torch.tensor(expected, dtype=dtype).reshape(-1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "op", "inputs", "expected"),
    [
        case("average does not overflow", torch.float16, "AVG", [60000, 60000], 60000),
        case("integer average truncates", torch.int32, "AVG", [-3, 0], -1),
        case("bool sum is any", torch.bool, "SUM", [[1, 1, 0], [1, 0, 0]], [1, 1, 0]),
        case("bool product is all", torch.bool, "PRODUCT", [[1, 1, 0], [1, 0, 0]], [1, 0, 0]),
        case("int16 wraps", torch.int16, "SUM", [32767, 2], -32767),
        case("uint16 wraps", torch.uint16, "SUM", [65535, 2], 1),
        case("uint32 wraps", torch.uint32, "SUM", [2**32 - 1, 2], 1),
        case("uint64 wraps", torch.uint64, "SUM", [2**63 + 5, 2**63 + 1], 6),
        case("complex64", torch.complex64, "SUM", [1 + 2j, 10 - 5j], 11 - 3j),
        case("complex128", torch.complex128, "AVG", [1 + 2j, 10 - 5j], 5.5 - 1.5j),
        case("e4m3 saturates", torch.float8_e4m3fn, "SUM", [[448, 1], [448, 2]], [448, 3]),
        case("e5m2 saturates", torch.float8_e5m2, "SUM", [[57344, 1], [57344, 2]], [57344, 3]),
        case("minus zero is less", torch.float32, "MIN", [[0.0, -0.0], [-0.0, 0.0]], [-0.0, -0.0]),
    ],
)
def test_two_ranks(rank, device, dtype, op, inputs, expected):
    check(rank, device, dtype, op, inputs, expected)


@pytest.mark.ranks(4)
def test_four_ranks(rank, device):
    rows = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 0, 1, 2], [3, 4, 5, 6]]
    check(rank, device, torch.int32, "SUM", rows, [18, 12, 16, 20])
    check(rank, device, torch.float16, "SUM", [2048, 1, 1, 1], 2052)
    check(rank, device, torch.float32, "SUM", [1e8, 1, -1e8, 1], 0)


@pytest.mark.ranks(5)
def test_the_fifth_rank_is_added_last(rank, device):
    check(rank, device, torch.float32, "SUM", [1e8, 1, -1e8, 1, 1], 1)


@pytest.mark.ranks(8)
def test_bfloat16_rounds_once(rank, device):
    check(rank, device, torch.bfloat16, "SUM", [256] + [1] * 7, 264)


@pytest.mark.ranks(2, 3, 5)
def test_nan_on_any_rank_wins_min_and_max(rank, size, device):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            tensor = torch.tensor([NAN if r == rank else rank for r in range(size)], dtype=dtype, device=device)
            dist.all_reduce(tensor, op)
            same(tensor, [NAN] * size)


@pytest.mark.ranks(3)
def test_bits_do_not_depend_on_size_or_offset(rank, size, device):
    for dtype in (torch.float32, torch.bfloat16):
        expected = ordered_sum([noise(r, 999, dtype=dtype).float() for r in range(size)]).to(dtype)
        alone = noise(rank, 999, dtype=dtype).to(device)
        large = torch.zeros((64 << 20) // dtype.itemsize, dtype=dtype, device=device)
        large[1001:2000] = alone
        dist.all_reduce(alone)
        dist.all_reduce(large)
        same_bits(alone, expected)
        same_bits(large[1001:2000], expected)


@pytest.mark.ranks(2)
def test_more_than_4_gib_in_one_call(rank):
    tensor = torch.from_numpy(numpy.zeros(2**32 + 5, numpy.uint8))  # Only pages that are written take memory.
    tensor[-5:] = torch.arange(5) + rank
    dist.reduce(tensor, 0)
    same(tensor[-6:], [[0, 1, 3, 5, 7, 9], [0, 1, 2, 3, 4, 5]][rank])


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 5)
def test_cpu_and_gpu_give_equal_bits(rank):
    """Random bits, so that NaNs, infinities and subnormals are among them."""
    raw = torch.randint(256, (1 << 16,), dtype=torch.uint8, generator=torch.Generator().manual_seed(rank))
    floats = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64]:
        for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG):
            on_cpu, on_gpu = raw.clone(), raw.cuda()
            dist.all_reduce(on_cpu.view(dtype), op)
            dist.all_reduce(on_gpu.view(dtype), op)
            assert torch.equal(on_cpu, on_gpu.cpu()), f"{dtype}, {op}"
