"""What the benchmarks assume of the source."""

import shutil
import subprocess

import pytest

import bare


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_the_core_compiles_without_diagnosis(tmp_path):
    subprocess.run(["go", "build", "-overlay", bare.write_overlay(tmp_path), "./core"], cwd=bare.ROOT, check=True)
