"""A test marked `ranks(2, 3)` runs its body on every rank of a job of each size. `rank` and `size` say where it is.

One that takes `device` runs on CPUs and, marked `gpu`, on one GPU that all ranks share.
"""

import functools
import inspect

import pytest

from goccl import _extension
from harness import Job

_jobs = {}


@pytest.fixture(scope="session", autouse=True)
def _built():
    _extension.build()  # Here, so that no test's time limit includes the compiler.
    yield
    while _jobs:
        _jobs.popitem()[1].close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rank():
    """Each rank's own number takes the place of this."""


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker:
        if "size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("size")
        metafunc.parametrize("size", marker.args, ids=lambda size: f"{size}ranks")


def _call(function, **arguments):
    function(**{name: arguments[name] for name in inspect.signature(function).parameters})


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = pyfuncitem.callspec.params
    key = (arguments["size"], "cuda" if pyfuncitem.get_closest_marker("gpu") else "cpu")
    env = marker.kwargs.get("env")
    job = Job(*key, env) if env is not None else _jobs.pop(key, None) or Job(*key)
    try:
        job.run(functools.partial(_call, pyfuncitem.function), **arguments)
    except BaseException:
        job.close()
        raise
    if env is None:
        _jobs[key] = job
    else:
        job.close()
    return True
