"""Each way to install, in a new environment outside the checkout. It takes minutes: run it with `make test-install`."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
OLDEST_TORCH = "2.11.0"

pytestmark = pytest.mark.install


def run(*command, cwd, **env):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": "", **env}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def packages_with(version):
    """A directory that holds this torch. It is gigabytes, so new environments borrow it."""
    if torch.__version__.startswith(version):
        return sysconfig.get_path("purelib")
    cached = Path.home() / ".cache/goccl" / f"torch-{version}-{sys.implementation.cache_tag}"
    if not cached.exists():
        partial = f"{cached}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        run(sys.executable, "-m", "pip", "install", "--target", partial, f"torch=={version}", "scikit-learn", cwd=ROOT)
        os.rename(partial, cached)
    return cached


@pytest.mark.parametrize("way", ["directory", "git", "wheel"])
def test_install_and_run_the_main_job(way, tmp_path):
    version = OLDEST_TORCH if way == "directory" else torch.__version__
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    path = os.environ["PATH"]
    if way == "wheel":
        source = run("make", "--silent", "wheel", f"PYTHON={sys.executable}", cwd=ROOT).split()[-1]
        assert "manylinux_2_28" in source
        path = str(tmp_path / "env/bin")  # It has neither Go nor a compiler.
    else:
        source = "." if way == "directory" else f"git+file://{ROOT}"
    run(python, "-m", "pip", "install", source, cwd=ROOT, PATH=path)

    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "torch.pth").write_text(f"{packages_with(version)}\n")
    assert (site / "goccl/py.typed").exists()
    assert (site / "goccl/_native/notices/google.golang.org/grpc/NOTICE.txt").exists()
    here = {"cwd": tmp_path, "PATH": path, "GOCCL_CACHE_DIR": str(tmp_path / "cache")}
    found = run(python, "-c", "import goccl, torch; print(goccl.library_path(), torch.__version__)", **here).split()
    assert found[0].startswith(str(site)) and found[1].startswith(version)

    # Without its import, the script finds goccl through torch's entry points.
    script = (ROOT / "examples/ddp_digits.py").read_text()
    assert "import goccl" in script
    (tmp_path / "train.py").write_text(script.replace("import goccl", ""))
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1")
    output = run(python, *torchrun, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "train.py", **here)
    assert "weights are identical" in output
    bench = ("bench", "--peers", "none", "--size", "4K", "--rounds", "1")
    assert "4 KiB" in run(tmp_path / "env/bin/goccl", *bench, **here)
    shared = ("run", "--share-gpu", "--", python, "-c", "import os; print(os.environ['GOCCL_LOCAL_RANK'])")
    assert run(tmp_path / "env/bin/goccl", *shared, **here, LOCAL_RANK="1") == "1\n"
