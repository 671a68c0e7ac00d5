"""Imports PyTorch's distributed suite, decides how each of its tests is to be run, and runs one.

The suite reads the backend's name and the world size when it is imported, so it is imported once for each pair.
Ranks are forked from this process, which therefore must never start CUDA or goccl's core.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import re
import sys
import unittest
from unittest import mock

import one_gpu
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from goccl import _extension, _torch

# Each test runs with the first name and the first world size that the suite does not skip it for.
_NAMES = {"gloo": ("gloo",), "goccl": ("goccl", "gloo", "mpi", "nccl")}
_WORLD_SIZES = {"cpu": (3, 4), "gpu": (3, 4), "gpu-training": (2, 4)}
_GPU_COLLECTIVE = re.compile("_cuda|nccl|coalescing_manager|batch_isend_irecv")
_NOT_ON_ONE_GPU = {
    "uses NCCL itself": (
        "test_average_parameters",
        "test_batch_isend_irecv_mixed_backend_err",
        "test_ddp_profiling_execution_trace",
        "test_monitored_barrier_allreduce_hang",
        "test_monitored_barrier_allreduce_hang_wait_all_ranks",
        "test_nccl_high_priority_stream",
    ),
    "takes its GPU's number for its rank": (
        "test_ddp_device",
        "test_ddp_hook_parity_allreduce_process_group",
        "test_ddp_logging_data_gpu",
        "test_new_subgroups_by_enumeration",
        "test_post_localSGD_optimizer_step_reload",
    ),
}

# Asking for a GPU starts CUDA, and a child forked after that cannot use it.
_hidden_gpu = mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    test: str
    backend: str
    name: str  # What the suite takes the backend for.
    world_size: int
    gpu: bool
    skipped: str | None


def _needs_gpus(count):
    def decorate(test):
        test.needs_gpu = True
        return _needs_ranks(count)(test)

    return decorate


def _needs_ranks(count):
    return lambda test: unittest.skipIf(int(os.environ["WORLD_SIZE"]) < count, f"needs {count} ranks")(test)


def has_gpu():
    """Asks in a forked child, as a rank would."""

    def probe():
        _hidden_gpu.stop()
        one_gpu.enter()

    child = multiprocessing.get_context("fork").Process(target=probe)
    child.start()
    child.join()
    return child.exitcode == 0


def prepare():
    """Does once what every rank would do, and lets goccl pass the suite's decorators."""
    importlib.import_module("torch._dynamo")  # It keeps the functions that the next line replaces.
    _hidden_gpu.start()
    sys.modules["numba"] = None  # The suite would ask it for a GPU, which starts CUDA.
    _extension.load()
    _torch.register()
    from torch.testing._internal import common_distributed as common

    for name in ("_inductor.config", "fx.experimental.symbolic_shapes", "testing._internal.common_device_type"):
        importlib.import_module(f"torch.{name}")
    for names in common.DistTestCases.backend_feature.values():
        names.add("goccl")
    # The suite's own decorators may start every rank only to skip.
    common.skip_if_no_gpu = _needs_gpus(1)
    common.skip_if_lt_x_gpu = lambda count, **_: _needs_gpus(count)
    common.skip_if_small_worldsize = _needs_ranks(3)  # It asks for 8, but its tests use ranks 0 to 2.
    common.init_multigpu_helper = lambda size, _backend: {rank: [0] for rank in range(size)}


@functools.cache
def _import_suite(name, world_size):
    os.environ.update(BACKEND=name, WORLD_SIZE=str(world_size), INIT_METHOD="file://")
    spec = importlib.util.find_spec("torch.testing._internal.distributed.distributed_test")
    suite = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)
    for attribute, names in vars(suite).items():
        if attribute.endswith("PROFILING_SUPPORTED_BACKENDS"):
            names.append("goccl")
    return suite


def _first_enabled(test, backend, part):
    plans = []
    for name in _NAMES[backend]:
        for world_size in _WORLD_SIZES[part]:
            function = getattr(_import_suite(name, world_size).DistributedTest._DistTestBase, test)
            skipped = function.__unittest_skip_why__ if getattr(function, "__unittest_skip__", False) else None
            gpu = hasattr(function, "needs_gpu") or (name == "nccl" and not skipped)
            plans.append(Plan(test, backend, name, world_size, gpu, skipped))
            if not skipped:
                return plans[-1]
    return plans[0]


def plans(part, backends, pattern=""):
    """The `cpu` part lists the whole suite, and skips what the other two parts run."""
    tests = _import_suite("goccl", _WORLD_SIZES[part][0]).DistributedTest._DistTestBase
    for test in dir(tests):
        if not test.startswith("test_") or not re.search(pattern, test):
            continue
        home = "gpu" if _GPU_COLLECTIVE.search(test) else "gpu-training"
        if part != "cpu" and (part != home or not _first_enabled(test, "goccl", part).gpu):
            continue
        for backend in backends:
            plan = _first_enabled(test, backend, part)
            reasons = [reason for reason, names in _NOT_ON_ONE_GPU.items() if test in names]
            if part == "cpu" and plan.gpu:
                reasons.append("needs a GPU")
            yield dataclasses.replace(plan, skipped=reasons[0]) if reasons else plan


def _register_as_gloo(suite):
    if hasattr(distributed_c10d, "_create_gloo_process_group"):
        dist.Backend.register_backend("gloo", _torch._create, extended_api=True, devices=["cpu", "cuda"])
    else:
        # Older torch makes a group of this name itself, whatever has been registered. So make goccl's, and rename it.
        make = distributed_c10d._new_process_group_helper

        def make_renamed(size, rank, ranks, name, *rest, **more):
            group, store = make(size, rank, ranks, "goccl", *rest, **more)
            if group in distributed_c10d._world.pg_map:
                distributed_c10d._world.pg_map[group] = (name, store)
            return group, store

        distributed_c10d._new_process_group_helper = make_renamed
    find = suite.get_profiling_event
    suite.get_profiling_event = lambda name, *rest, **more: find(name.replace("gloo:", "goccl:"), *rest, **more)


def _test_case(suite, plan):
    enough_gpus = mock.patch.object(torch.cuda, "device_count", lambda: plan.world_size)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            suite.INIT_METHOD = os.environ["INIT_METHOD"]
            self._start_processes(multiprocessing.get_context("fork").Process)

        @classmethod
        def _run(cls, *arguments, **options):
            if plan.gpu:
                _hidden_gpu.stop()
                one_gpu.enter()
                enough_gpus.start()  # Only for the check that the suite makes before the test.
            super()._run(*arguments, **options)

        def run_test(self, *arguments):
            if plan.gpu:
                enough_gpus.stop()
            actual = dist.group.WORLD._get_backend(torch.device("cpu")).name()
            assert actual == plan.backend, f"the group is {actual}'s, not {plan.backend}'s"
            super().run_test(*arguments)

        def _check_return_codes(self, *arguments):
            super()._check_return_codes(*arguments)  # It overlooks a crash on any rank but the first.
            codes = [process.exitcode for process in self.processes]
            assert not any(codes), f"the ranks exited with {codes}"

    return Case(plan.test)


def run(plan, timeout):
    """Returns the outcome and its reason. It changes torch, so it needs a process of its own."""
    from torch.testing._internal import common_distributed as common

    suite = _import_suite(plan.name, plan.world_size)
    sys.modules[suite.__name__] = suite  # Some tests pickle its classes.
    if plan.backend == "goccl" and plan.name == "gloo":
        _register_as_gloo(suite)
    else:
        suite.BACKEND = plan.backend  # As `mpi` or `nccl`, goccl only borrows the name to pass the decorators.
    os.environ.update(BACKEND=suite.BACKEND, WORLD_SIZE=str(plan.world_size))
    common.get_timeout = lambda _test: timeout

    case, result = _test_case(suite, plan), unittest.TestResult()
    case.run(result)
    with contextlib.suppress(AttributeError, FileNotFoundError):
        os.unlink(case.file_name)
    for _, trace in result.errors + result.failures:
        return "failed", trace
    for _, reason in result.skipped:
        return "skipped", reason
    return "passed", ""
