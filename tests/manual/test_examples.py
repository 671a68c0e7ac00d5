"""Runs the manual's code, and brings about the messages that it shows. test_commands.py has its shell blocks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import goccl
from goccl import Communicator, _extension
from harness import TIMEOUT, Job
from launcher import as_under_torchrun
from pages import BLOCKS, HOST_AND_PID, ROOT, assert_shows, block

GOCCL = ROOT / "build/bin/goccl"

# Blocks that another test reads from their page.
covered = {
    block("CONTRIBUTING.md", "func (m member) line"),  # tests/docs_test.go
    block("reference/c-api.md", "int main"),  # test_commands.py
    block("reference/go-api.md", "func main"),  # the same
    block("guide/getting-started.md", "import goccl"),  # the same
    block("guide/stalls.md", "import goccl"),  # the same
    block("guide/clusters.md", "trained on"),  # test_two_hosts.py
    block("guide/clusters.md", "ranks agree"),  # the same
    block("guide/compression.md", "compress_gradients"),  # test_compressed_gradients
    block("guide/pytorch.md", "Accelerator(cpu=True)"),  # tests/training/test_frameworks.py
    block("guide/pytorch.md", "Accelerator()"),  # the same, on a GPU
    block("guide/pytorch.md", "DDPStrategy"),  # the same
}


def example(*places):
    """Gives a test the block at each (page, words), as `text`."""
    blocks = [block(*place) for place in places]
    covered.update(blocks)
    return pytest.mark.parametrize("text", [each.text for each in blocks], ids=map(str, blocks))


def test_every_block_has_a_test():
    assert [str(each) for each in BLOCKS if not each.is_shell and each not in covered] == []


@example(("internals/architecture.md", "FRONT ENDS"))
def test_the_diagram_has_every_executor_and_part(text):
    sources = (ROOT / "core/internal").glob("**/*.go")
    executors = {path.parent.name for path in sources if re.search(r"_ \w+\.Executor +=", path.read_text())}
    assert {"host", "shared", "sched"} <= executors
    assert {*executors, "recovery", "monitor", "member", "mesh"} <= set(re.findall(r"\w+", text))


def evaluate(text, **names):
    """Runs an example that takes these names for granted, and returns all that it then has."""
    names.update(goccl=goccl, torch=torch, dist=dist)
    exec(text, names)
    return names


def in_threads(function, *iterables):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, *iterables))


@contextlib.contextmanager
def threads_as_ranks(size):
    comms = Communicator.init_all(size)
    yield comms
    for comm in comms:
        comm.abort()


@pytest.fixture(scope="module", autouse=True)
def _built():
    _extension.build()


def start_and_sum(rank, text):
    evaluate(text)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    return dist.get_backend(), total.item()


@example(
    ("README.md", "import goccl"), ("guide/pytorch.md", "import torch.distributed"), ("guide/pytorch.md", "set_device")
)
def test_starting_torch(text):
    with Job(2, joined=False) as job, as_under_torchrun(job, "cpu"):
        assert job.run(start_and_sum, text=text) == [("goccl", 3)] * 2


def values_after(rank, text, name="values"):
    return evaluate(text)[name].tolist()


@example(("reference/torch-backend.md", "async_op=True"))
def test_an_asynchronous_call(text):
    with Job(2, joined=False) as job, as_under_torchrun(job, "cpu"):
        assert job.run(values_after, text=text, name="gradients") == [[2] * 4] * 2


@example(("reference/python-api.md", "from_env"))
def test_the_python_api(text):
    with Job(2, joined=False) as job, as_under_torchrun(job, "cpu"):
        assert job.run(values_after, text=text) == [[3] * 4] * 2


@example(("reference/c-api.md", "gocclRun"))
def test_the_c_api(text, tmp_path):
    (tmp_path / "call.c").write_text(f"""
        #include <goccl.h>
        #include <stdio.h>
        int main(void) {{
          gocclComm comm;
          float values[] = {{1, 2}};
          size_t n = 2;
          if (gocclCommInitFromEnv(&comm, NULL) != gocclSuccess) return 1;
          {text}
          printf("%g %g\\n", values[0], values[1]);
        }}""")
    flags = [f"-I{ROOT}/capi/include", f"-L{ROOT}/build/lib", f"-Wl,-rpath,{ROOT}/build/lib", "-lgoccl"]
    subprocess.run(["cc", "-Wall", "-Werror", "call.c", *flags], cwd=tmp_path, check=True)
    with Job(2, joined=False) as job, as_under_torchrun(job, "cpu"):
        assert job.run(output_of, program=tmp_path / "a.out") == ["2 4\n"] * 2


def output_of(rank, program):
    return subprocess.check_output(program, text=True)


@example(("reference/numerics.md", "def tree"))
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_order_of_a_sum(text, dtype):
    inputs = list(np.random.default_rng(0).standard_normal((7, 1000)).astype(dtype))
    expected = evaluate(text, inputs=inputs)["result"]
    with threads_as_ranks(7) as comms:
        in_threads(lambda comm, own: comm.allreduce(own, own), comms, inputs)
    assert inputs[0].tobytes() == expected.tobytes()


@example(("reference/numerics.md", "def rounded"))
@pytest.mark.parametrize("bits", [8, 4])
def test_the_quantized_format(text, bits):
    rounded = evaluate(text, np=np)["rounded"]
    inputs = np.random.default_rng(0).standard_normal((3, 4, 64)).astype(np.float32)
    inputs[:, 2] = 0
    seen = np.apply_along_axis(rounded, 2, inputs, bits)
    expected = np.apply_along_axis(rounded, 1, (seen[0] + seen[1]) + seen[2], bits)
    outputs, feedback = np.empty_like(inputs), np.zeros_like(inputs)
    with threads_as_ranks(3) as comms:
        in_threads(lambda c: c.allreduce(inputs[c.rank], outputs[c.rank], bits=bits, feedback=feedback[c.rank]), comms)
    assert [output.tobytes() for output in outputs] == [expected.tobytes()] * 3
    assert feedback[2].tobytes() == (inputs[2] - seen[2]).tobytes()  # The last rank has no part of the sum.


def gradient_with_feedback(rank, text, directory):
    os.chdir(directory)
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    names = evaluate(block("guide/compression.md", "compress_gradients").text, model=model)
    model(torch.tensor([127, 0.25])).backward()
    first = model.module.weight.grad.tolist()
    evaluate(text, feedback=names["feedback"])
    return first, names["feedback"].state_dict()["feedback"]["weight"].tolist()


@example(("guide/compression.md", "torch.save"))
def test_compressed_gradients(text, tmp_path):
    with Job(2) as job:
        assert job.run(gradient_with_feedback, text=text, directory=tmp_path) == [([[127, 0]], [0, 0.25])] * 2


@example(("reference/windows.md", "register_window"))
def test_a_put(text):
    def halo_of(comm):
        neighbours = {"left": (comm.rank - 1) % 3, "right": (comm.rank + 1) % 3}
        return evaluate(text, comm=comm, halo=np.zeros(1), edge=np.full(1, comm.rank + 1.0), **neighbours)["halo"][0]

    with threads_as_ranks(3) as comms:
        assert in_threads(halo_of, comms) == [3, 1, 2]


def sum_after(rank, text):
    evaluate(text)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    return total.item()


@example(("reference/checkpoints.md", "prepare"))
def test_a_checkpoint(text, tmp_path):
    with subprocess.Popen([GOCCL, "serve", "--listen", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            (tmp_path / "place").write_text(f"goccl://{server.stdout.readline().split()[-1]}")
            with Job(2, env={"NCCL_CHECKPOINT_KVS_PATH": str(tmp_path / "place")}) as job:
                assert job.run(sum_after, text=text) == [3, 3]
        finally:
            server.terminate()


def weight_after_elastic_steps(rank, text):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    data = {"batch": lambda step, shard: torch.tensor([float(shard)]), "loss_of": lambda model, x: model(x).sum()}
    evaluate(text, model=model, optimizer=optimizer, scheduler=scheduler, **data)
    return model.weight.item()


@example(("guide/elastic.md", "job.steps"))
def test_an_elastic_job(text):
    with subprocess.Popen([GOCCL, "serve", "--listen", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            text = text.replace("head:29550", server.stdout.readline().split()[-1])
            with Job(2, joined=False) as job:
                assert job.run(weight_after_elastic_steps, text=text) == [-3500] * 2
        finally:
            server.terminate()


program = {}  # A rank's variables, from one call of it to the next.


def wrap_a_model(rank):
    module = torch.nn.Linear(1, 1, bias=False)
    program.update(module=module, model=DistributedDataParallel(module), dist=dist, goccl=goccl)
    program["DistributedDataParallel"] = DistributedDataParallel
    program["train_step"] = lambda: program["model"](torch.tensor([float(rank)])).backward()


def recover(rank, text, forewarned):
    if forewarned:  # Then the error comes in the middle of the backward pass, and not at its end.
        with pytest.raises(dist.DistBackendError):
            dist.barrier()
    exec(text, program)
    program["module"].zero_grad()
    program["train_step"]()
    return program["module"].weight.grad.item()


@example(("guide/recovery.md", "train_step"))
@pytest.mark.parametrize("forewarned", [False, True])
def test_recovery(text, forewarned):
    with Job(3) as job:
        job.run(wrap_a_model)
        job.signal(0, signal.SIGKILL)
        assert job.run(recover, [1, 2], text=text, forewarned=forewarned) == [1.5, 1.5]


def drift_apart_and_catch_up(rank, text):
    """`rank` is the number from before the loss."""
    optimizer = torch.optim.SGD(program["module"].parameters(), lr=0.1, momentum=0.9)
    program["module"].weight.grad.fill_(rank)
    optimizer.step()
    step = evaluate(text, step=10 + rank, optimizer=optimizer)["step"]
    return dist.get_rank(), step, optimizer.state[program["module"].weight]["momentum_buffer"].item()


@example(("guide/recovery.md", "load_state_dict"))
def test_bringing_the_survivors_into_step(text):
    with Job(3) as job:
        job.run(wrap_a_model)
        job.signal(0, signal.SIGKILL)
        job.run(recover, [1, 2], text=block("guide/recovery.md", "train_step").text, forewarned=False)
        assert job.run(drift_apart_and_catch_up, [1, 2], text=text) == [(0, 11, 1), (1, 11, 1)]


@example(("README.md", "ranks disagree"), ("guide/errors.md", "ranks disagree"))
def test_a_disagreement(text):
    all_done = threading.Barrier(4, timeout=TIMEOUT)

    def complaint(comm):
        values = np.zeros(1024, np.float32)
        for _ in range(41):
            comm.allreduce(values, values)
        all_done.wait()  # Otherwise the failure could end a slower rank's call 41.
        values = values[:1000] if comm.rank == 3 else values
        with pytest.raises(goccl.Error) as caught:
            comm.allreduce(values, values)
            comm.barrier()
        return str(caught.value)

    with threads_as_ranks(4) as comms:  # Any of the three may be the first to meet rank 3.
        assert_shows(text, in_threads(complaint, comms)[0], varies=r"(?<=rank )0")


def time_out(rank):
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(milliseconds=100))
    if rank == 0:
        with pytest.raises(dist.DistBackendError) as caught:
            dist.barrier(group)
        return str(caught.value)
    return None


@example(("internals/conformance.md", "timed out"))
def test_a_timeout(text):
    with Job(2) as job:
        assert_shows(text, job.run(time_out)[0], HOST_AND_PID)


def wait_in_a_cycle(rank, ids):
    os.environ["GOCCL_STALL_WARNING"] = "0.5" if rank == 0 else "off"  # Otherwise either may be the one to report.
    a, b = (Communicator.init(2, rank, ids[name], goccl.Config(comm_name=name)) for name in "ab")
    values = np.zeros(4, np.float32)
    a.allreduce(values, values) if rank == 0 else b.barrier()


def eventually(check):
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@example(("guide/stalls.md", "has waited 30s"))
def test_a_stall_report(text, tmp_path):
    log = tmp_path / "log"
    log.touch()
    with Job(2, env={"NCCL_DEBUG_FILE": str(log)}, joined=False) as job:
        job.start(wait_in_a_cycle, ids={name: goccl.get_unique_id() for name in "ab"})
        eventually(lambda: assert_shows(text, log.read_text(), HOST_AND_PID + "|30s"))


@example(("internals/monitoring.md", "ten times GOCCL_HEARTBEAT_TIMEOUT"))
def test_the_error_of_a_cycle(text):
    with Job(2, env={"GOCCL_HEARTBEAT_TIMEOUT": "1"}, joined=False) as job:
        job.start(wait_in_a_cycle, ids={name: goccl.get_unique_id() for name in "ab"})
        with pytest.raises(pytest.fail.Exception) as failure:
            job.results()
    heading, first, second, advice = text.splitlines()
    if re.search(r"GOCCL_HEARTBEAT_TIMEOUT:\n +rank 1", str(failure.value)):  # A cycle may be listed from either rank.
        first, second = second, first
    assert_shows("\n".join([heading, first, second, advice]), str(failure.value), HOST_AND_PID + "|10m0s")


def lag_and_stall(rank):
    values = torch.zeros(1 << 20)
    for _ in range(5):
        time.sleep(0.1 * (rank == 1))
        dist.all_reduce(values)


def reduce_alone(rank):
    dist.all_reduce(torch.zeros(1 << 20))


@example(("guide/stalls.md", "$ goccl status"))
def test_status(text):
    command, shown = text.split("\n", 1)
    figures = r"[0-9a-f]{16}|\bn\d|\b\d{3,}"
    shown = re.sub(r"[\d.]+ (GiB|s)\b", "000 ...", shown)  # The unit varies too.
    with Job(3) as job:
        job.run(lag_and_stall)
        job.signal(2, signal.SIGSTOP)
        job.start(reduce_alone, [0])
        status = [GOCCL, *command.split()[2:]]
        eventually(lambda: assert_shows(shown, subprocess.check_output(status, text=True), figures))


@example(("internals/schedules.md", "copy in2"))
def test_a_schedule(text):
    assert f"`{text}`" in (ROOT / "core/internal/plan/plan_test.go").read_text(), "the planner's transcript differs"


START = "import goccl; goccl.Communicator.from_env().destroy()"


def log_of(**env):
    return subprocess.run([sys.executable, "-c", START], env=os.environ | env, capture_output=True, text=True).stderr


@example(("reference/settings.md", "NAME=VALUE"))
def test_a_file_of_settings(text, tmp_path):
    (tmp_path / "nccl.conf").write_text(text)
    log = log_of(NCCL_CONF_FILE=str(tmp_path / "nccl.conf"))
    assert "INFO [INIT] connected" in log
    assert "WARN" not in log


@example(("reference/settings.md", "is not a setting"))
def test_a_misspelt_setting(text):
    assert_shows(text, log_of(GOCCL_TIMOUT="1"), varies=r"\S*\d\S*")


@example(("reference/device-api.md", "__global__"))
def test_the_kernel_compiles(text):
    """Against the stand-ins for CUDA with which the driver's double runs kernels."""
    stand_ins = ROOT / "core/internal/gpu/kernels/simulate/onesided.cpp"
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/capi/include", "-include", stand_ins, "-xc++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
