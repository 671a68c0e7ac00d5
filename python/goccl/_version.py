"""The release, as goccl's header states it. setup.py runs this file too, so it imports nothing of the package."""

import re
from pathlib import Path


def read_version(headers: Path) -> str:
    text = (headers / "goccl" / "version.h").read_text()
    return ".".join(re.findall(r"#define GOCCL_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", text))
