"""Imports go one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import distfft

PACKAGE = Path(distfft.__file__).parent
PUBLIC = "distfft"
EVERYWHERE = {"numpy", "array_libraries", "interruptions", "recent"}
MAY_IMPORT = {
    "geometry": {"errors"},
    "planner": {"errors", "geometry"},
    "callbacks": {"errors", "geometry"},
    "codegen": {"errors", "geometry", "planner", "callbacks"},
    "transport": {"errors", "mpi4py"},
    "runtime": {"errors", "geometry", "planner", "callbacks", "codegen", "transport"},
    "cpu": {"errors", "geometry", "planner", "callbacks", "codegen", "transport", "runtime", "llvmlite", "scipy"},
    "gpu": {"errors", "geometry", "planner", "callbacks", "codegen", "transport", "runtime", "hip", "cuda"},
    "fusion": {"errors", "geometry", "planner", "callbacks", "runtime"},
    "frameworks": {PUBLIC, "api", "cupy", "jax", "torch"},
    "api": {
        "frameworks",
        "fusion",
        "errors",
        "geometry",
        "planner",
        "callbacks",
        "codegen",
        "transport",
        "runtime",
        "cpu",
        "gpu",
    },
    "fft": {PUBLIC, "scipy", "mpi4py"},
    "files": {PUBLIC, "geometry", "h5py"},
    "cases": {PUBLIC, "geometry", "testing", "files", "yaml", "mpi4py", "scipy"},
    "compat": {PUBLIC, "files", "mpi4py"},
    "service": {PUBLIC, "files", "cases"},
    "cli": {PUBLIC, "transport", "testing", "files", "cases", "service", "mpi4py"},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == PUBLIC:
            yield from (PUBLIC if alias.name in distfft.__all__ else f"distfft.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports(layer):
    used = {
        name.removeprefix("distfft.").split(".")[0]
        for file in (PACKAGE / layer).rglob("*.py")
        for name in imports(file)
    }
    assert used - sys.stdlib_module_names - EVERYWHERE - {layer} <= MAY_IMPORT[layer]


def test_importing_and_explaining_start_neither_mpi_nor_llvm():
    program = (
        "import sys, distfft; distfft.explain((8, 8), float, ranks=4); print({'mpi4py', 'llvmlite'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
