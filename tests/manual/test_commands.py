"""Runs every shell block of the manual as typed, in a directory that has the files which the commands name.

A new command is run unless it is listed here. A block that starts with `$ ` also shows its output.
"""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pages import BLOCKS, HOST_AND_PID, PAGES, ROOT, assert_shows, block
from shell import install, run

# Commands that have these words are left out, for the reason given. The flags of goccl's own are still checked.
NOT_RUN = {
    "--device cuda": "needs a GPU",
    "--share-gpu": "needs a GPU; tests/clients runs it on one",
    "all_reduce_perf": "the same",
    "--node-rank": "two hosts must run these at once, which test_two_hosts.py does",
    "--nnodes 2 ...": "is only a pattern; test_two_hosts.py runs it in full",
    "--at node0": "needs another host; tests/network runs jobs on simulated ones",
    "pip install": "installs packages; tests/install runs it",
    "make conformance": "takes minutes; tests/conformance runs a sample",
    "examples/elastic.py": "tests/training/test_scripts.py runs it",
    "make demo": "tests/torch/test_programs.py runs it",
    "make build": "installs packages; it is how these tests were set up",
    "make peers": "installs packages; .ci/run runs it",
    "make format": "changes the checkout",
    "make test": "runs this test",
    ".ci/run": "the same",
}

# Blocks that are tested in test_examples.py, since they need a running job or are not commands.
ELSEWHERE = [block("guide/stalls.md", "$ goccl status"), block("reference/settings.md", "NAME=VALUE")]

# Edits that keep a command short, and on loopback.
ADAPTED = {
    r"^goccl bench.*": r"\g<0> --size 8,64K --rounds 1 --time 1ms",
    r"^go test \S+$": r'(cd "$CHECKOUT"; \g<0> -race -run KnownAnswers)',  # `make test` has compiled it for -race.
    r"^go test .* -bench \.$": r'(cd "$CHECKOUT"; \g<0> -race -bench Small -benchtime 1x)',
    r"\.\./goccl": '"$CHECKOUT"',
    r"^(goccl serve --listen) 0\.0\.0\.0:29550(.*)": r"coproc \1 127.0.0.1:0\2; head -1 <&$COPROC; kill $!; wait $!",
    r"^cc example\.c .*": r"\g<0>; ./a.out",
}

# What a block that shows no output must print, by words that it has.
PRINTS = {
    "cc example.c": "3 3",
    "./my_nccl_program": "3 3",
    "NCCL_DEBUG=INFO": "... goccl INFO [INIT] connected ...",
    "NCCL_SHM_DISABLE=1": "... is reached over the network: ...",
    "TORCH_NCCL_BLOCKING_WAIT=1": "trained on 2 ranks...",
    "goccl plan --json": '"schema": 1,',
    "goccl plan --ranks 16": "... chosen",
    "goccl plan --topo": "... chosen",
    "GOCCL_TRACE": "...AllReduce...",
    "goccl serve": "listening on 127.0.0.1:...",
    "go test": "BenchmarkSmall...ns/op...",
    "goccl bench --api torch": "all_reduce, float32, in place, 2 ranks..., cpu, through torch",
    "--loss 0.1%": "... on 2 hosts with links of 0.0500 GB/s, a round trip of 100 ms, 0.1% loss\n... gloo µs speedup",
    "--sites 2": "... in 2 sites joined by 0.0125 GB/s, a round trip of 40 ms\n... gloo µs speedup",
    "--data gradients": "MB sent ...",
    "--cables": "... on 2 hosts with cables of 0.0500 + 0.0250 GB/s\n... gloo µs speedup",
    "make build frameworks": "2 ranks on cpu\nfloat32\nloss ... -> ...",
}

# What differs from run to run in the output that a block shows.
VARIES = HOST_AND_PID + r"|(?<=has waited )\w+"

# Most commands get this as train.py, since it starts much sooner than the guide's program, which imports torch.
QUICK_PROGRAM = """
import array, goccl
with goccl.Communicator.from_env() as comm:
    values = array.array("f", [1])
    comm.allreduce(values, values)
"""
PAGES_WITH_THE_GUIDES_PROGRAM = {"guide/getting-started.md", "reference/cuda-failures.md"}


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


def furnish(directory, page, script):
    """Puts the files that the script names in the directory, and returns where to run it."""
    for name in ("build", "capi", "examples"):
        (directory / name).symlink_to(ROOT / name)
    train = block("guide/getting-started.md", "import goccl").text
    (directory / "train.py").write_text(train if page in PAGES_WITH_THE_GUIDES_PROGRAM else QUICK_PROGRAM)
    (directory / "late.py").write_text(block("guide/stalls.md", "import goccl").text)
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


def environment(directory):
    env = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1"}  # torchrun's
    env.update(CHECKOUT=str(ROOT), GOFLAGS="-tags=grpcnotrace")  # So Go reuses what `make build` compiled.
    return install(directory / ".venv") | env


def can_simulate_networks():
    unshare = subprocess.run(["unshare", "--map-root-user", "--net", "true"], capture_output=True, check=False)
    return unshare.returncode == 0 and os.access("/dev/net/tun", os.R_OK | os.W_OK)


SHELLS = [each for each in BLOCKS if each.is_shell and each not in ELSEWHERE]


@pytest.mark.parametrize("shell", [shell for shell in SHELLS if script_of(shell)], ids=str)
def test_a_block_of_commands(shell, tmp_path):
    script = script_of(shell)
    if re.search(r"goccl bench .*--(link|cables)", script) and not can_simulate_networks():
        pytest.skip("needs network namespaces and /dev/net/tun")
    printed = run(script, furnish(tmp_path, shell.page, script), environment(tmp_path))
    if shell.language != "sh":
        assert_shows(re.sub(r"(?m)^\$ .*\n", "", shell.text), printed, VARIES)
    for words, line in PRINTS.items():
        if words in shell.text:
            assert_shows(line, printed)


def test_every_exception_is_still_needed():
    commands = [command for shell in SHELLS for command in commands_of(shell)]
    assert [words for words in NOT_RUN if not any(words in command for command in commands)] == []
    assert [pattern for pattern in ADAPTED if not any(re.search(pattern, command) for command in commands)] == []
    assert [words for words in PRINTS if not any(words in shell.text for shell in SHELLS if script_of(shell))] == []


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


def test_the_drop_ins_recipes_set_what_the_clients_are_tested_with():
    tests = "".join(path.read_text() for path in (ROOT / "tests/clients").glob("*.py"))
    recipes = "\n".join(shell.text for shell in SHELLS if shell.page == "guide/drop-in.md")
    settings = re.findall(r"\b([A-Z_]+)=(\S+)", recipes)
    assert settings
    assert [(name, value) for name, value in settings if f'"{name}"' not in tests or f'"{value}"' not in tests] == []
