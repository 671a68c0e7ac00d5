"""8- and 4-bit gradients, beside exact training in one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import goccl
from harness import noise, refused, same, same_bits
from test_cuda import captured
from test_training import gloo

pytestmark = pytest.mark.ranks(4)
WRAPPERS = ["DDP", "DDP with views", "FSDP2", "HSDP"]


def plain():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(50, 50) for _ in range(4)))


def wrap(how, device="cpu"):
    model = plain().to(device)
    if how.startswith("DDP"):  # The first step has one bucket, and the rest have several.
        return DistributedDataParallel(model, bucket_cap_mb=0.01, gradient_as_bucket_view=how != "DDP")
    if how == "HSDP" and not hasattr(torch.distributed.fsdp.FSDPModule, "set_custom_all_reduce"):
        pytest.skip("this torch cannot replace HSDP's all-reduce")
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicas", "shards")) if how == "HSDP" else None
    for module in (*model, model):
        fully_shard(module, mesh=mesh or init_device_mesh(device, (4,)))
    return model


def gradients(model, step, rank=None, scale=1.0):
    model.zero_grad()
    inputs = noise(10 * step + (dist.get_rank() if rank is None else rank), 8, 50)
    (model(inputs.to(next(model.parameters()).device)).square().sum() * scale).backward()
    whole = (p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters())
    return torch.cat([gradient.flatten() for gradient in whole]).cpu()


def exact(step):
    return sum(gradients(plain(), step, rank) for rank in range(4)) / 4


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("how", WRAPPERS)
def test_the_errors_of_many_steps_do_not_add_up(how, bits):
    add_up_many_steps(how, bits, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("how", ["DDP", "FSDP2"])
def test_the_errors_of_many_steps_do_not_add_up_on_a_gpu(how, bits):
    add_up_many_steps(how, bits, "cuda")


def add_up_many_steps(how, bits, device):
    """Every step has the same gradients, so it would round them the same way but for the feedback."""
    model, want = wrap(how, device), exact(0)
    goccl.compress_gradients(model, bits=bits)
    steps = torch.stack([gradients(model, 0) for _ in range(30)])
    first, total = (steps[0] - want).norm(), (steps.sum(0) - 30 * want).norm()
    assert 0 < first < want.norm() * {8: 0.02, 4: 0.3}[bits]
    assert total < 2 * first

    everyones = [torch.empty_like(steps) for _ in range(4)]
    dist.all_gather(everyones, steps)
    for theirs in everyones:
        same_bits(theirs, steps)


def test_feedback_survives_the_rebuilding_of_buckets():
    model = wrap("DDP")
    feedback = goccl.compress_gradients(model, bits=4)
    sent = sum(gradients(model, step) for step in range(3))
    assert model._get_ddp_logging_data()["has_rebuilt_buckets"]
    kept = feedback.state_dict()["feedback"]
    left = torch.cat([kept[name] for name, _ in model.module.named_parameters()])
    dist.all_reduce(left, dist.ReduceOp.AVG)
    torch.testing.assert_close(sent + left, sum(exact(step) for step in range(3)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("how", WRAPPERS)
def test_saved_feedback_gives_the_same_next_step(how):
    models = [wrap(how), wrap(how)]
    first, second = (goccl.compress_gradients(model, bits=4) for model in models)
    for step in range(3):
        gradients(models[0], step)
        gradients(models[1], 7 + step)
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    same_bits(gradients(models[1], 3), gradients(models[0], 3))


def test_sharded_feedback_of_another_mesh_is_dropped():
    model = wrap("FSDP2")
    feedback = goccl.compress_gradients(model, bits=4)
    first = gradients(model, 0)
    feedback.load_state_dict(
        feedback.state_dict() | {"meshes": {name: [2, 2] for name in feedback.state_dict()["meshes"]}}
    )
    same_bits(gradients(model, 0), first)


def test_feedback_of_another_model_is_refused():
    feedback = goccl.compress_gradients(wrap("DDP"))
    for state, words in (
        ({}, "version"),
        ({"version": 1, "feedback": {"other": torch.zeros(1)}}, "'other'"),
        ({"version": 1, "feedback": {"0.bias": torch.zeros(1)}}, "1 elements, not 50"),
    ):
        with pytest.raises(ValueError, match=words):
            feedback.load_state_dict(copy.deepcopy(state))


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("how", WRAPPERS)
def test_an_overflow_reaches_every_rank_and_leaves_no_trace(how, resumes):
    model, want = wrap(how), exact(1)
    feedback = goccl.compress_gradients(model)
    for step in range(2):
        gradients(model, step)
    overflowed = gradients(model, 2, scale=3e38 if dist.get_rank() == 1 else 1e30).isfinite()
    assert overflowed.any()
    assert not overflowed.all()
    if resumes:
        model = wrap(how)
        goccl.compress_gradients(model).load_state_dict(feedback.state_dict())
    assert (gradients(model, 1) - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("how", WRAPPERS)
def test_an_overflow_in_one_shard_leaves_no_trace_in_the_others(how):
    def overflow_first_row(layer, inputs, output):
        output.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([0]), torch.inf))

    model, want = wrap(how), exact(1)
    goccl.compress_gradients(model)
    first_layer = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
    with first_layer.register_forward_hook(overflow_first_row):
        overflowed = ~gradients(model, 0, scale=1e30).isfinite()
    assert overflowed.sum() == 51
    assert (gradients(model, 1) - want).norm() < 0.02 * want.norm()


def test_infinities_and_nans_stay_in_their_places():
    values, feedback = torch.ones(300), torch.zeros(300)
    if dist.get_rank() == 2:
        values[[0, 5, 299]] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    goccl.quantized_all_reduce(values, bits=4, feedback=feedback, async_op=True).wait()
    same(values, [torch.inf, *[4.0] * 4, -torch.inf, *[4.0] * 293, torch.nan])
    same(feedback, torch.zeros(300))


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(TypeError, match="Sequential is neither"):
        goccl.compress_gradients(plain())
    with pytest.raises(ValueError, match="bits is 2"):
        goccl.compress_gradients(wrap("DDP"), bits=2)
    with pytest.raises(ValueError, match="gloo"):
        goccl.compress_gradients(DistributedDataParallel(plain(), process_group=gloo()))
    with refused("not int64"):
        goccl.quantized_all_reduce(torch.arange(3))


def test_sparse_and_float64_gradients_stay_exact():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1)).double()
    reference, model = copy.deepcopy(layers), DistributedDataParallel(layers)
    goccl.compress_gradients(model, bits=4)
    model(torch.tensor([dist.get_rank()])).sum().backward()
    reference(torch.arange(4)).mean().backward()
    for got, want in zip(layers.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.to_dense(), want.grad.to_dense())


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_gives_the_bits_of_a_cpu(rank, bits, dtype):
    def results(device):
        made, feedback = [], torch.zeros(2, 4 * 3_000_001, device=device)
        for step in range(2):
            values = noise(4 * step + rank, feedback.shape[1], dtype=dtype).to(device)
            values[1000 * rank] = torch.inf
            part = values.new_empty(len(values) // 4)
            goccl.quantized_reduce_scatter(part, values, dist.ReduceOp.AVG, bits=bits, feedback=feedback[0])
            goccl.quantized_all_reduce(values, bits=bits, feedback=feedback[1], async_op=True).wait()
            made += [part, values]
        return [*made, feedback]

    for on_gpu, on_cpu in zip(results("cuda"), results("cpu"), strict=True):
        same_bits(on_gpu.cpu(), on_cpu)


@pytest.mark.gpu
def test_a_graph_replays_a_quantized_call(rank):
    values, feedback, on_cpu = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda"), torch.zeros(1000)
    graph, _ = captured(lambda: goccl.quantized_all_reduce(values, bits=4, feedback=feedback))
    for step in range(3):
        want = noise(4 * step + rank, 1000)
        values.copy_(want)
        graph.replay()
        goccl.quantized_all_reduce(want, bits=4, feedback=on_cpu)
        same_bits(values.cpu(), want)
