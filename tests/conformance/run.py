"""Runs PyTorch's distributed suite with goccl and with Gloo, and compares them. See docs/internals/conformance.md."""

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import time
from pathlib import Path

import comparison
from comparison import Result

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_DISABLE_ADDR2LINE": "1",  # It takes seconds for each error that a test expects.
}
RANK_FAILURE = re.compile(r"Process \d+ exited with error code.*?(?=\nProcess \d+ exited|\Z)", re.DOTALL)
NOISE = re.compile(
    r"\s*([~^]*$|(frame )?#\d+|To execute this|python .* Case\.|This message can be|Started process)"
    r'|\s*File "(case|common_\w+|connection|context|popen_fork|process|run|selectors|threading|torch_suite)\.py"'
    r", line \d+ in"
)
GRACE_SECONDS = 20  # After a test's timeout, for the suite to collect its ranks' stacks.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--part", choices=("cpu", "gpu", "gpu-training"), default="cpu")
    add("--backend", choices=("goccl", "gloo"), help="run only this one")
    add("-k", "--match", default="", metavar="REGEX", help="run only the tests whose names match")
    add("-j", "--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 2), help="tests at a time")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for each test")
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="start no test after this long")
    add("--resume", action="store_true", help="keep the results that passed, and run the rest")
    add("--results", type=Path, default=comparison.MANUAL.parents[2] / "build" / "conformance", metavar="DIRECTORY")
    return parser.parse_args()


class Records:
    """A result and a log for each test and backend."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def log(self, plan):
        return self.directory / f"{plan.test}.{plan.backend}.log"

    def _path(self, plan):
        return self.log(plan).with_suffix(".json")

    def read(self, plan):
        if plan.skipped:
            return Result("skipped", plan.skipped)
        try:
            return Result(*json.loads(self._path(plan).read_text()))
        except (FileNotFoundError, ValueError):
            return Result("not run")

    def write(self, plan, result):
        self._path(plan).write_text(json.dumps(result))

    def forget(self, plan):
        self._path(plan).unlink(missing_ok=True)


class Job:
    """One test, in a process group of its own so that no rank outlives it."""

    def __init__(self, run, plan, records, timeout):
        self.plan, self._records = plan, records
        self.started = time.monotonic()
        self.deadline = self.started + timeout + GRACE_SECONDS
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(run, timeout))
        self.process.start()

    def _main(self, run, timeout):
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with self._records.log(self.plan).open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        outcome, reason = run(self.plan, timeout)
        if outcome == "failed" and not RANK_FAILURE.search(reason):  # A crash or a hang: only the ranks' output tells.
            reason = self._records.log(self.plan).read_text(errors="replace") + reason
        self._records.write(self.plan, Result(outcome, reason))

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def finish(self):
        self.kill()
        if self._records.read(self.plan).outcome == "not run":
            self._records.write(self.plan, Result("failed", "the test's process hung or crashed"))
        return self._records.read(self.plan)


def run_all(run, plans, records, options, stop_at):
    waiting, running = collections.deque(plans), []
    try:
        while running or (waiting and time.monotonic() < stop_at):
            while waiting and len(running) < options.jobs and time.monotonic() < stop_at:
                running.append(Job(run, waiting.popleft(), records, options.timeout))
            multiprocessing.connection.wait([job.process.sentinel for job in running], timeout=0.5)
            for job in [job for job in running if not job.process.is_alive() or time.monotonic() > job.deadline]:
                running.remove(job)
                plan, outcome, seconds = job.plan, job.finish().outcome, time.monotonic() - job.started
                alias = f" as {plan.name}" if plan.name != plan.backend else ""
                print(f"{outcome:7} {seconds:5.1f} s  {plan.backend + alias:13}  {plan.test}", flush=True)
    finally:
        for job in running:
            job.kill()


def explain(plan, records):
    """The first failed rank's traceback, without C++ frames. After a crash or a hang, the end of the ranks' output."""
    reason = records.read(plan).reason
    failure = RANK_FAILURE.search(reason)
    text = failure[0] if failure else reason
    lines = [re.sub(r'(?<=File ").*/|^[EIW]\d{4} .*?\] ', "", line)[:240] for line in text.splitlines()]
    lines = [line for line in lines if not NOISE.match(line)]
    return "\n".join(f"    {line}" for line in [*lines[-14 if failure else -50 :], f"See {records.log(plan)}"])


def report(plans, records):
    """Prints the failures and the counts, and says whether goccl conforms."""
    results = collections.defaultdict(dict)
    for plan in plans:
        results[plan.backend][plan.test] = records.read(plan)
    allowed_errors, problems = comparison.allowed_failures(), collections.defaultdict(list)
    for plan in plans:
        result, allowed_error = results[plan.backend][plan.test], allowed_errors.get(plan.test)
        if plan.backend == "goccl":
            gloo = results.get("gloo", {}).get(plan.test)
            problem = comparison.find_problem(result, gloo, allowed_error)
            if problem:
                problems[problem].append(plan.test)
        if result.outcome == "failed" and not (
            plan.backend == "goccl" and comparison.is_allowed_failure(result, allowed_error)
        ):
            print(f"\n{plan.test} fails with {plan.backend}:\n{explain(plan, records)}")
    print()
    for problem, tests in problems.items():
        print(f"{problem} ({len(tests)}): {' '.join(tests[:20])}{' ...' if tests[20:] else ''}")
    for backend, outcomes in results.items():
        counts = collections.Counter(result.outcome for result in outcomes.values())
        listed = sum(
            comparison.is_allowed_failure(result, allowed_errors.get(test)) for test, result in outcomes.items()
        )
        print(
            f"{backend}: {counts['passed']} passed, {counts['failed']} failed"
            + (f" ({listed} listed in {comparison.MANUAL.name})" if listed else "")
            + f", {counts['skipped']} skipped"
            + (f", {counts['not run']} not run" if counts["not run"] else "")
        )
    return not problems


def main():
    options = parse_arguments()
    stop_at = time.monotonic() + options.stop_after
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    os.environ.update(ENVIRONMENT, **({"CUDA_VISIBLE_DEVICES": ""} if options.part == "cpu" else {}))
    import torch
    import torch_suite

    torch_suite.prepare()
    backends = [options.backend] if options.backend else ["goccl", "gloo"]
    plans = list(torch_suite.plans(options.part, backends, options.match))
    if not plans:
        sys.exit(f"no test of this part matches {options.match!r}")
    # Otherwise both backends would fail every test alike, which would count as conforming.
    if options.part != "cpu" and not torch_suite.has_gpu():
        sys.exit(f"--part {options.part} needs an NVIDIA GPU")
    records = Records(options.results / f"torch-{torch.__version__}-{options.part}")
    due = [p for p in plans if not p.skipped and not (options.resume and records.read(p).outcome == "passed")]
    for plan in due:
        records.forget(plan)
    print(f"torch {torch.__version__}, part {options.part}: {len(due)} runs, {options.jobs} at a time", flush=True)
    gc.freeze()  # Or each rank's collector would copy the whole heap.
    run_all(torch_suite.run, due, records, options, stop_at)
    gc.unfreeze()
    sys.exit(0 if report(plans, records) else 1)


if __name__ == "__main__":
    main()
