"""Runs every shell block of the manual as typed, in a directory that has the files which the commands name.

A new command is run unless it is listed here. A block that starts with `$ ` also shows its output.
"""

import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from goccl import _extension
from harness import QUIET_ENV, TIMEOUT
from pages import BLOCKS, PAGES, ROOT, assert_shows, block

# Commands that have these words are left out, for the reason given. The flags of goccl's own are still checked.
NOT_RUN = {
    "--device cuda": "needs a GPU",
    "--share-gpu": "needs a GPU; tests/clients runs it on one",
    "--nnodes 2": "needs another host; tests/network runs jobs on simulated ones",
    "--at node0": "the same",
    "make demo": "tests/torch/test_programs.py runs it",
    "make build": "installs packages; it is how these tests were set up",
    "make peers": "installs packages; .ci/run runs it",
    "make format": "changes the checkout",
    "make test": "runs this test",
    ".ci/run": "the same",
}

# Blocks that are tested in test_examples.py, since they need a running job or are not commands.
ELSEWHERE = [block("internals/monitoring.md", "$ goccl status"), block("reference/settings.md", "NAME=VALUE")]

# Edits that keep a command short, and on loopback.
ADAPTED = {
    r"^goccl bench.*": r"\g<0> --size 8,64K --rounds 1 --time 1ms",
    r"^go test \S+$": r'(cd "$CHECKOUT"; \g<0> -race -run KnownAnswers)',  # `make test` has compiled it for -race.
    r"^go test .* -bench \.$": r'(cd "$CHECKOUT"; \g<0> -race -bench Small -benchtime 1x)',
    r"\.\./goccl": '"$CHECKOUT"',
    r"^(goccl serve --listen) 0\.0\.0\.0:29550": r"coproc \1 127.0.0.1:0; head -1 <&$COPROC; kill $!; wait $!",
    r"^cc example\.c .*": r"\g<0>; ./a.out",
}

# What a block that shows no output must print, by its first command.
PRINTS = {
    "cc example.c": "3 3",
    "goccl run": "3 3",
    "GOCCL_TRACE": "...AllReduce...",
    "export GOCCL_TOKEN=$": "listening on 127.0.0.1:...",
    "go test": "BenchmarkSmall...ns/op...",
    "make peers": "all_reduce, float32, in place, 2 ranks..., cpu, through torch",
    "make build frameworks": "2 ranks on cpu\nfloat32\nloss ... -> ...",
}

TRAIN = """
import array, goccl
with goccl.Communicator.from_env() as comm:
    values = array.array("f", [1])
    comm.allreduce(values, values)
"""


def commands_of(shell):
    if shell.language == "sh":
        typed = shell.text.splitlines()
    else:
        typed = [line[2:] for line in shell.text.splitlines() if line.startswith("$ ")]
    return [re.sub(r" +# .*", "", line) for line in typed]


def script_of(shell):
    commands = [command for command in commands_of(shell) if not any(words in command for words in NOT_RUN)]
    for pattern, replacement in ADAPTED.items():
        commands = [re.sub(pattern, replacement, command) for command in commands]
    return "\n".join(commands) if any(not command.startswith("export") for command in commands) else ""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the programs that an installation would put on PATH."""
    _extension.build()
    home = tmp_path_factory.mktemp("manual")
    (home / "bin").mkdir()
    for name, module in {"torchrun": "torch.distributed.run", "goccl": "goccl"}.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {module} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    return home


def furnish(directory, home, script):
    for name in ("build", "capi", "examples"):
        (directory / name).symlink_to(ROOT / name)
    (directory / ".venv").symlink_to(home)
    (directory / "train.py").write_text(TRAIN)
    (directory / "example.c").write_text(block("reference/c-api.md", "int main").text)
    shutil.copy(Path(__file__).with_name("machine.xml"), directory)
    if "my_nccl_program" in script:  # It has no run path, so only `goccl run` can give it a library.
        compiler = "cc example.c -o my_nccl_program -Icapi/include -Lbuild/lib -l:libnccl.so.2"
        subprocess.run(compiler.split(), cwd=directory, check=True)
    if "go build" in script:
        directory = directory / "sum"
        directory.mkdir()
        (directory / "main.go").write_text(block("reference/go-api.md", "func main").text)
    return directory


def run(script, directory, home):
    env = {**os.environ, **QUIET_ENV, "PATH": f"{home}/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    env.update(PET_RDZV_BACKEND="c10d", PET_RDZV_ENDPOINT="127.0.0.1:0", PET_LOCAL_ADDR="127.0.0.1")  # torchrun's
    env.update(CHECKOUT=str(ROOT), GOFLAGS="-tags=grpcnotrace")  # So Go reuses what `make build` compiled.
    command = ["bash", "-euo", "pipefail", "-c", script]
    with subprocess.Popen(command, cwd=directory, env=env, stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            printed = shell.communicate(timeout=3 * TIMEOUT)[0].decode()
        except BaseException:
            os.killpg(shell.pid, signal.SIGTERM)
            raise
    assert shell.returncode == 0, f"{script}\nfailed after printing:\n{printed}"
    return printed


SHELLS = [each for each in BLOCKS if each.is_shell and each not in ELSEWHERE]


@pytest.mark.parametrize("shell", [shell for shell in SHELLS if script_of(shell)], ids=str)
def test_a_block_of_commands(shell, home, tmp_path):
    script = script_of(shell)
    printed = run(script, furnish(tmp_path, home, script), home)
    if shell.language != "sh":
        assert_shows(re.sub(r"(?m)^\$ .*\n", "", shell.text), printed)
    for start, line in PRINTS.items():
        if shell.text.startswith(start):
            assert_shows(line, printed)


def test_every_exception_is_still_needed():
    commands = [command for shell in SHELLS for command in commands_of(shell)]
    assert [words for words in NOT_RUN if not any(words in command for command in commands)] == []
    assert [pattern for pattern in ADAPTED if not any(re.search(pattern, command) for command in commands)] == []
    assert [start for start in PRINTS if not any(shell.text.startswith(start) for shell in SHELLS)] == []


@functools.cache
def help_of(subcommand):
    return subprocess.check_output([ROOT / "build/bin/goccl", subcommand, "--help"], text=True)


@pytest.mark.parametrize("page", PAGES)
def test_subcommands_and_flags_exist(page):
    """Also those in running text, and in commands that are not run."""
    commands = [command for shell in SHELLS if shell.page == page for command in commands_of(shell)]
    for command in commands + re.findall(r"`(goccl [^`\n]*)`", PAGES[page]):
        if found := re.search(r"(?:^| )goccl ([a-z]+)(.*?)(?: -- |$)", command):
            known = re.findall(r"--?[a-z][a-z-]*", help_of(found[1]))
            assert set(re.findall(r" (--?[a-z][a-z-]*)", found[2])) <= set(known), command
