"""The Python package's imports all point one way."""

import ast
import graphlib
from pathlib import Path

import offloadd

PACKAGE = Path(offloadd.__file__).parent
# Each may import only from the rows above its own.
LAYERS = [
    {"_commands", "_errors", "_internals"},
    {"_config", "_tensors"},
    {"_library", "_sharding"},
    {"_ranks"},
    {"_job"},
    {"_optim"},
    {"_parallel"},
    {"_engine"},
    {"checkpointing", "hf", "megatron", "utils", "zero"},
    {"_stand_in"},
    {"__init__", "__main__"},
]


def imports_of(path):
    """The files that it imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                places = (source / name.name, source)
                files = (f for p in places for f in (p.with_suffix(".py"), p / "__init__.py"))
                yield next(file for file in files if file.exists())


GRAPH = {path: set(imports_of(path)) for path in PACKAGE.rglob("*.py")}


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_each_package_imports_only_from_lower_ones():
    def package_of(path):
        return path.relative_to(PACKAGE).parts[0].removesuffix(".py")

    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    pairs = {(package_of(a), package_of(b)) for a, imported in GRAPH.items() for b in imported}
    assert [(a, b) for a, b in pairs if a != b and height[a] <= height[b]] == []
