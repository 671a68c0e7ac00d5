"""`make test-gpu`: runs the Go and Python tests that need a GPU, and ends with one line for both.

Usage: run_gpu.py MAKE [pytest arguments]
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree


def counted(status, passed, failed):
    """A run that crashed, or that ran nothing, is a failure even if no test reported one."""
    return passed, max(failed, int(status != 0 or passed == 0))


def go_tests(make):
    verbose = f"GPU_TEST_ARGS=-test.v {os.environ.get('GPU_TEST_ARGS', '')}"
    command = [*shlex.split(make), "--no-print-directory", "test-gpu-go", verbose]
    outcomes = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            outcomes += re.findall(r"^--- (PASS|FAIL|SKIP)", line)
    return counted(process.returncode, outcomes.count("PASS"), len(outcomes) - outcomes.count("PASS"))


def python_tests(marks, arguments):
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-m", marks, f"--junit-xml={report}", *arguments]
        status = subprocess.run(command, check=False).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = sum(any(child.tag in ("failure", "error", "skipped") for child in case) for case in cases)
    return counted(status, len(cases) - failed, failed)


if __name__ == "__main__":
    with subprocess.Popen([sys.executable, "-m", "goccl._extension"]):  # The Go tests need not wait for the compiler.
        go = go_tests(sys.argv[1])
    if sys.argv[2:] or not importlib.util.find_spec("xdist"):
        python = [python_tests("gpu", sys.argv[2:])]
    else:
        workers = [f"--numprocesses={min(len(os.sched_getaffinity(0)) // 4, 4)}", "--dist=worksteal"]
        python = [python_tests("gpu and not alone", workers), python_tests("gpu and alone", [])]
    passed, failed = map(sum, zip(go, *python, strict=True))
    print(f"{passed} passed, {failed} failed")
    sys.exit(int(failed > 0))
