"""The modules of the Python package do not import each other in a circle, not even from inside a function."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "python" / "goccl"


def read_imports(package):
    """Map each module of a package to those of its modules that it imports."""
    modules = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = path

    imports = {name: set() for name in modules}
    for name, path in modules.items():
        parent = ".".join(path.parent.relative_to(package.parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                for alias in node.names:  # It is a module of its own, or something that the source defines.
                    submodule = f"{source}.{alias.name}"
                    imports[name].add(submodule if submodule in modules else source)
        imports[name] &= modules.keys()
    return imports


def test_the_package_has_no_import_circle():
    imports = read_imports(PACKAGE)
    assert "goccl._coalescing" in imports["goccl._torch"]  # That import is inside a function.
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("statement", ["from toy import a", "import toy.a", "from toy.a import x", "from . import a"])
def test_a_circle_through_a_function_is_found(tmp_path, statement):
    package = tmp_path / "toy"
    package.mkdir()
    (package / "a.py").write_text("from toy import b\n")
    (package / "b.py").write_text(f"def f():\n    {statement}\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(read_imports(package)).prepare()
