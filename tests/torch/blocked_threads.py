"""Lets a test wait until a thread is inside a blocking call, however busy the machine is."""

import time
from pathlib import Path


def await_sleep(thread):
    """Returns once the thread sleeps at several checks in a row. One that only waits for a core or the GIL does not."""
    status, checks = Path(f"/proc/self/task/{thread.native_id}/stat"), 0
    while checks < 5:
        time.sleep(0.005)
        checks = checks + 1 if status.read_text().rpartition(")")[2].split()[0] == "S" else 0
