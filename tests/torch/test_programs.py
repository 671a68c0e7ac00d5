"""Whole programs: importing, building, torchrun, the command, and exit."""

import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import exits
import goccl
from goccl import _extension, _paths
from harness import QUIET_ENV, TIMEOUT, refused

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, **env):
    return run(sys.executable, *arguments, **env)


def run(*command, **env):
    env = {**os.environ, **QUIET_ENV, **env}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return result.stdout


def test_make_demo(device):
    gpus = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run("make", "--directory", ROOT, "demo", f"PYTHON={sys.executable}", **gpus)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert ("on CPUs" in output) == (device == "cpu")
    assert losses[-1] < losses[0] / 5
    assert "weights are identical" in output


FORKED_RANKS = """
import sys, torch, torch.distributed as dist, goccl

def main(rank, store, device):
    dist.init_process_group("goccl", init_method="file://" + store, rank=rank, world_size=3)
    tensor = torch.full((1000,), rank + 1.0, device=device)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [6.0] * 1000
    dist.destroy_process_group()

torch.multiprocessing.start_processes(main, tuple(sys.argv[1:]), nprocs=3, start_method="fork")
"""


def test_ranks_that_are_forks_of_one_process_tell_each_other_apart(tmp_path, device):
    python("-c", FORKED_RANKS, tmp_path / "store", device)


def test_ranks_exit_with_their_own_status(tmp_path):
    assert json.loads(python(exits.__file__, tmp_path)) == {job.__name__: [40, 41] for job in exits.JOBS}


def test_importing_is_light_and_may_come_before_torch():
    script = """
import os, sys
import goccl
assert "torch" not in sys.modules
assert len(os.listdir("/proc/self/task")) == 1
import torch.distributed as dist
assert "libgoccl" not in open("/proc/self/maps").read()
dist.init_process_group("goccl", store=dist.HashStore(), rank=0, world_size=1)
maps = open("/proc/self/maps").read()
assert "libgoccl-core.so" in maps and os.path.realpath(goccl.library_path()) not in maps
"""
    python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_an_old_import_hook_does_not_keep_torch_from_loading():
    script = """
import sys
class Old:
    def find_module(self, name, path=None):
        return None
sys.meta_path.insert(0, Old())
import goccl
import torch.distributed as dist
assert hasattr(dist.Backend, "GOCCL")
"""
    python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_the_command_and_the_package_are_one_release():
    assert python("-m", "goccl", "version").split() == ["goccl", goccl.__version__]


def test_the_command_is_told_the_interpreter(tmp_path):
    script = """
from goccl import _command, _paths
import shutil
_paths.built = lambda name: shutil.which("env")
_command.main()
"""
    assert f"GOCCL_PYTHON={sys.executable}" in python("-c", script).splitlines()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a stand-in for the compiler. Returns the file to which each run adds a line."""
    script = tmp_path / "compiler"
    script.write_text(
        '#!/bin/sh\necho run >> "$0.runs"\nwhile [ "$1" != -o ]; do shift; done\nsleep 0.1\ntouch "$2"\n'
        '[ -z "$COMPLAINT" ] || { echo "$COMPLAINT" >&2; exit 1; }\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("GOCCL_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "compiler.runs"


def test_ranks_that_start_together_compile_once(compiler, capfd):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: _extension.build(), range(4)))) == 1
    assert compiler.read_text() == "run\n"
    assert len(capfd.readouterr().err.splitlines()) == 1


def test_another_torch_or_source_compiles_again(compiler, tmp_path, monkeypatch):
    sources = shutil.copytree(_paths.EXTENSION_SOURCES, tmp_path / "sources")
    monkeypatch.setattr(_paths, "EXTENSION_SOURCES", sources)
    built = {_extension.build()}
    (sources / "work.h").write_text("")
    built.add(_extension.build())
    monkeypatch.setattr(torch, "__version__", "2.99.0+cpu")
    built.add(_extension.build())
    assert len(built) == 3


def test_build_failures_say_what_to_do(compiler, monkeypatch):
    monkeypatch.setenv("COMPLAINT", "out of luck")
    for _ in range(2):  # Its output is not cached.
        with refused("out of luck"):
            _extension.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with refused(r"no C\+\+ compiler named no-such-compiler"):
        _extension.build()
    monkeypatch.setenv("GOCCL_CACHE_DIR", str(compiler))
    with refused("GOCCL_CACHE_DIR"):
        _extension.build()
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with refused("2.11 or later"):
        _extension.build()


@pytest.mark.parametrize("home", [None, "/proc/nobody", "/dev/null"])
def test_a_user_with_no_home_gets_a_private_cache(compiler, tmp_path, monkeypatch, home):
    for name in ("GOCCL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home is not None:
        monkeypatch.setenv("HOME", home)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # As in a container that is run with any user id.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache = tmp_path / f"goccl-cache-{os.geteuid()}"
    for _ in range(2):
        assert _extension.build().is_relative_to(cache)
    assert compiler.read_text() == "run\n"

    cache.chmod(0o777)
    with refused("only this user", "GOCCL_CACHE_DIR"):
        _extension.build()
