"""Times a 4 KiB all-reduce beside a build that has none of what diagnosis adds to a call.

The arguments are the command that builds the core, less its output and package.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from goccl import _paths

ROOT = Path(__file__).resolve().parents[1]

# Each edit keeps its file's lines in place, so that the compiler's profile fits both builds.
EDITS = {
    "core/run.go": {"c.tracer != nil": "false"},
    "core/internal/call/journal.go": {"\tj.calls++\n": "\tif true { return &j.records[0] }\n"},
    "core/internal/host/collective.go": {
        "Course != nil": "Course != nil && false",
        "since != 0": "since != 0 && false",
    },
    "core/internal/host/comm.go": {"Course != nil": "Course != nil && false", "t.since = uptime()": ""},
    "core/internal/host/drive.go": {"d.stampCollectives(before)": ""},
    "core/internal/host/sprint.go": {"t.Course == nil": "true"},
}


def write_overlay(directory: Path) -> Path:
    copies = {}
    for number, (name, edits) in enumerate(EDITS.items()):
        text = (ROOT / name).read_text()
        for old, new in edits.items():
            if old not in text:
                sys.exit(f"{name} no longer has {old!r}")
            text = text.replace(old, new)
        copy = directory / f"{number}.go"
        copy.write_text(text)
        copies[str(ROOT / name)] = str(copy)
    overlay = directory / "overlay.json"
    overlay.write_text(json.dumps({"Replace": copies}))
    return overlay


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        outputs = ["-overlay", str(write_overlay(directory)), "-o", str(directory / "libgoccl-core.so")]
        subprocess.run(["env", *sys.argv[1:], *outputs, "./capi"], cwd=ROOT, check=True)
        front = shutil.copy(_paths.built("lib/libnccl.so.2"), directory)
        flags = ["--json", "--peers", "none", "--lib", front, "--size", "4K", "--rounds", "301", "--time", "10ms"]
        report = subprocess.check_output([_paths.built("bin/goccl"), "bench", *flags])
    whole, bare = (result["time_us"] for result in json.loads(report)["rows"][0]["results"])
    print(f"4 KiB all-reduce: {whole:.3f} µs, and {bare:.3f} without diagnosis, which costs {whole / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
