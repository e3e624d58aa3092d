"""Imports point one way through the folders, and a private name stays inside its folder."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import ttskit

ROOT = Path(ttskit.__file__).parent
LAYERS = ["audio", "text", "corpus", "features", "segmenting", "quality", "store", "datasets"]
LAYERS += ["batching", "display", "compat", "demo", "cli", "__main__"]


def name_of(path):
    return ".".join(["ttskit", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    )


TREES = {name_of(path): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}


def imports(tree):
    """Yield each import from the kit, in a function too, as a module and a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((a.name, "") for a in node.names if a.name.startswith("ttskit"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ttskit"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, "") if whole in TREES else (node.module, alias.name)


def layer(module):
    folder = (module.split(".") + ["cli"])[1]  # the package's top stands as high as the command
    return LAYERS.index(folder) if folder in LAYERS else -1


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def test_imports_point_down_the_layout_with_no_cycle():
    graph = {module: {used for used, _ in imports(tree)} for module, tree in TREES.items()}
    pairs = [(module, used) for module in graph for used in graph[module]]
    assert len(pairs) > 200 and [p for p in pairs if p[1] not in TREES] == []
    assert [(module, used) for module, used in pairs if layer(used) > layer(module)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_private_names_stay_inside_their_folder():
    def own(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                if isinstance(node, ast.Name):
                    yield node.id
                elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                    yield node.attr

    defined = defaultdict(set)
    for module, tree in TREES.items():
        defined[layer(module)].update(own(tree))
    ours, found = set().union(*defined.values()) - {"_replace"}, []  # a named tuple has it
    for module, tree in TREES.items():
        found += [
            (module, name)
            for used, name in imports(tree)
            if is_private(name) and layer(used) != layer(module)
        ]
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.Attribute)
                and ast.unparse(node.value)
                not in (
                    "self",
                    "super()",
                )
                and is_private(node.attr)
                and node.attr in ours - defined[layer(module)]
            ):
                found.append((module, node.attr))
    assert found == []
