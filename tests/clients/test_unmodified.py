"""Unmodified NCCL programs under `goccl run --share-gpu`. Training must give the losses of one process."""

import socket

import pytest
from drop_in import torchrun
from programs import task

BACKENDS = ["nccl", "goccl"]


@pytest.fixture(scope="module")
def alone():
    losses = [loss.item() for loss in task.fit(task.network(), "cpu")]
    assert losses[-1] < 0.97 * losses[0]
    return pytest.approx(losses, rel=2e-5)


@pytest.mark.parametrize(
    ("backend", "ranks", "start", "nonblocking"),
    [
        pytest.param("nccl", 2, "lazy", "0", marks=pytest.mark.gpu),
        pytest.param("nccl", 4, "eager", "0", marks=pytest.mark.clients),
        pytest.param("nccl", 2, "eager", "1", marks=pytest.mark.clients),
        pytest.param("nccl", 4, "lazy", "1", marks=pytest.mark.clients),
        pytest.param("goccl", 4, "eager", "0", marks=pytest.mark.clients),
    ],
)
def test_torch(tmp_path, alone, backend, ranks, start, nonblocking):
    # With error handling on, torch ends the process of a rank that aborts.
    env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": nonblocking, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    assert torchrun(tmp_path, ranks, "with_torch.py", backend, start, env=env) == {"ddp": alone, "fsdp2": alone}


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True"])
def test_workers_keep_their_local_ranks(tmp_path, allocator):
    assert torchrun(tmp_path, 3, "with_local_ranks.py", env={"PYTORCH_CUDA_ALLOC_CONF": allocator}) == "0\n"


@pytest.mark.clients
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_frameworks(tmp_path, alone, framework, backend):
    assert torchrun(tmp_path, 2, f"with_{framework}.py", backend) == alone


@pytest.mark.clients
def test_compile_with_graphs(tmp_path):
    results = torchrun(tmp_path, 2, "with_compile.py", env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    assert results == [4 * step + 3 for step in range(6)]


@pytest.mark.clients
def test_deepspeed(tmp_path, alone):
    assert torchrun(tmp_path, 3, "with_deepspeed.py") == alone


@pytest.mark.clients
def test_megatron(tmp_path_factory):
    def losses(tensor, pipeline):
        env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "TORCHDYNAMO_DISABLE": "1"}  # Compiling would take minutes.
        directory = tmp_path_factory.mktemp("megatron")
        return torchrun(directory, tensor * pipeline, "with_megatron.py", tensor, pipeline, env=env)

    expected = losses(1, 1)
    assert expected[-1] < 0.97 * expected[0]
    assert losses(2, 2) == pytest.approx(expected, rel=2e-5)


@pytest.mark.clients
def test_cupy(tmp_path):
    assert torchrun(tmp_path, 3, "with_cupy.py", local_rank_zero=True) == 9 * 15


@pytest.mark.clients
def test_jax(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    # Without the flag, XLA refuses a ragged all-to-all between processes.
    flags = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags}
    assert len(torchrun(tmp_path, 2, "with_jax.py", address, env=env, local_rank_zero=True)) == 12
