"""Where the native parts are: inside an installed package, or in the checkout around this one."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_BUNDLE = _PACKAGE / "_native"  # setup.py lays it out like the checkout
_ROOT = _BUNDLE if _BUNDLE.is_dir() else _PACKAGE.parent.parent

EXTENSION_SOURCES = _ROOT / "torchext"
HEADERS = _ROOT / "capi" / "include"
BACKENDS = _ROOT / "build" / "backends"  # Those that a wheel carries.
LIBRARY = "lib/libgoccl.so.0"


def built(name: str) -> Path:
    """Return a file that ``make native`` makes, such as ``bin/goccl``."""
    path = _ROOT / "build" / name
    if not path.exists():
        fix = "Reinstall goccl." if _ROOT == _BUNDLE else f"Run `make build` in {_ROOT}."
        raise FileNotFoundError(f"goccl: {path} is missing. {fix}")
    return path
