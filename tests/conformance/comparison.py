"""Compares goccl's results with Gloo's, and with the failures that the manual allows."""

import re
from pathlib import Path
from typing import NamedTuple

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "internals" / "conformance.md"


class Result(NamedTuple):
    outcome: str  # "passed", "failed", "skipped" or "not run"
    reason: str = ""


def allowed_failures():
    """Maps each test in the manual's table to words of the error that it may fail with."""
    return dict(re.findall(r"^\| `(test_\w+)` \| `([^`]+)` \|", MANUAL.read_text(), re.MULTILINE))


def is_allowed_failure(result, allowed_error):
    return bool(
        allowed_error and re.search(rf"^[\w.]+Error: .*{re.escape(allowed_error)}", result.reason, re.MULTILINE)
    )


def find_problem(goccl, gloo, allowed_error):
    """Says what is wrong with goccl's result in one test, if anything is. `gloo` is None if it was left out."""
    if goccl.outcome == "not run" or (gloo and gloo.outcome == "not run"):
        return "was not run"
    if goccl.outcome == "passed":
        return f"passes, but {MANUAL.name} lists it" if allowed_error else None
    if goccl.outcome == "skipped":
        return "is skipped, but passes with Gloo" if gloo and gloo.outcome == "passed" else None
    if is_allowed_failure(goccl, allowed_error) or (gloo and gloo.outcome == "failed"):
        return None
    return f"fails, but not as {MANUAL.name} says" if allowed_error else "fails"
