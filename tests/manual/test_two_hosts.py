"""Follows the guide's walk-through for two hosts, in the form that it gives for one machine."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pages import assert_shows, block
from shell import install, run

PAGE = "guide/clusters.md"


def two_free_ports():
    """Returns the first of two in a row. torchrun takes that one, and `goccl doctor` the next."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, contextlib.suppress(OSError, OverflowError):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


@pytest.fixture
def on_both_hosts(tmp_path):
    """Runs a block's first line on one host and its second on another, and returns what each printed."""
    (tmp_path / "train.py").write_text(block("guide/getting-started.md", "import goccl").text)
    env = install(tmp_path / ".venv") | {"PET_MASTER_PORT": str(two_free_ports())}
    token = run(block(PAGE, "openssl").text, tmp_path, env).strip()
    exports = block(PAGE, "export GOCCL_TOKEN").text.replace("PASTE_THE_TOKEN_HERE", token)
    exports += block(PAGE, "export GOCCL_PORT_RANGE").text

    def on_host(name, command):
        return run(exports + command.replace("node0", "127.0.0.1"), tmp_path, env | {"NCCL_HOSTID": name})

    def on_both(words):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(on_host, ["node0", "node1"], block(PAGE, words).text.splitlines()))

    return on_both


def test_checking_the_cluster(on_both_hosts):
    first, second = on_both_hosts("goccl doctor")
    assert_shows(block(PAGE, "ranks agree").text, first, varies=r"node\d")
    assert "round trip" not in second


def test_training(on_both_hosts):
    first, second = on_both_hosts("train.py")
    assert_shows(block(PAGE, "trained on").text, first)
    assert "trained on" not in second
