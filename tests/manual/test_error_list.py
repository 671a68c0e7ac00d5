"""Checks that each message in the guide's list of errors is one that goccl can give."""

import functools
import re
import signal

import pytest
import torch.distributed as dist

from harness import Job
from pages import PAGES, ROOT, assert_shows

FIRST_COLUMN = re.findall(r"(?m)^\| (`.*?) \|", PAGES["guide/errors.md"])
MESSAGES = [message for cell in FIRST_COLUMN for message in re.findall(r"`([^`]+)`", cell)]


@functools.cache
def string_literals():
    """Those of the product's source, one a line. A literal that goes on in the next line is joined."""
    literals = []
    for directory in ("capi", "core", "internal", "python", "torchext", "transport"):
        for path in (ROOT / directory).rglob("*"):
            if path.suffix in {".go", ".c", ".cpp", ".py"} and not path.name.endswith("_test.go"):
                code = re.sub(r"(?m)^\s*(//|#|/?\*).*", "", path.read_text())
                code = re.sub(r'"\s*\+?\s*\n\s*f?"', "", code)
                literals += re.findall(r'"((?:[^"\\\n]|\\.)*)"', code)
    return "\n".join(literals)


def test_the_list_was_read():
    assert len(FIRST_COLUMN) == len(re.findall(r"(?m)^\| (?!Message)", PAGES["guide/errors.md"])) > 0


@pytest.mark.parametrize("message", MESSAGES)
def test_a_message_is_in_the_source(message):
    """The parts between the "…" are sought one by one, since some messages are put together from several literals."""
    assert [part for part in map(str.strip, message.split("…")) if part not in string_literals()] == []


def destroy(rank):
    dist.destroy_process_group()


def error_of_a_barrier(rank):
    with pytest.raises(dist.DistBackendError) as caught:
        dist.barrier()
    return str(caught.value)


@pytest.mark.parametrize(
    ("message", "end_rank_1"),
    [
        ("… exited … needs it for …", lambda job: job.signal(1, signal.SIGKILL)),
        ("… destroyed the communicator … needs it for …", lambda job: job.run(destroy, [1])),
    ],
    ids=["killed", "finished early"],
)
def test_a_message_that_is_put_together(message, end_rank_1):
    assert message in MESSAGES
    with Job(2) as job:
        end_rank_1(job)
        assert_shows(re.sub(" ?… ?", "...", message), job.run(error_of_a_barrier, [0])[0])
