"""The package's shape: imports go down the layers, and the API page lists every public name."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import jaxkern as jk

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "jaxkern").rglob("*.py"))
LAYERS = [
    "runtime",
    "kernels",
    "operators",
    "solver",
    "gp",
    "machines",
    "tuning tables",
    "estimators io",
    "inspection",
    "search auto",
    "saving plot",
    "__init__",
    "cli",
    "__main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def may_import(importer, module):
    above, below = ([*name.split("."), "__init__"][1] for name in (importer, module))
    return above == below or LEVELS[below] < LEVELS[above]


def test_imports_only_go_down():
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}
    upward = [
        (name, module)
        for name, file in modules.items()
        for module in imported_modules(file)
        if module.split(".")[0] == "jaxkern" and not may_import(name, module)
    ]
    assert not upward
    assert {name.split(".")[1] for name in modules} == LEVELS.keys()


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}
    imports = {
        name: modules.keys() & {*found, *(each.rpartition(".")[0] for each in found)}
        for name, file in modules.items()
        for found in [list(imported_modules(file))]
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


def test_no_module_uses_a_private_name_of_another():
    trees = {file: list(ast.walk(ast.parse(file.read_text("utf-8")))) for file in FILES}
    defined = {file: set(map(defined_name, nodes)) for file, nodes in trees.items()}
    private = {name for name in set().union(*defined.values()) if re.fullmatch("_[^_].*", name)}
    # A subclass may use its base's, through self or super().
    used = [
        (file.name, name)
        for file, nodes in trees.items()
        for node in nodes
        if isinstance(node, ast.alias)
        or (isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"))
        for name in [node.name if isinstance(node, ast.alias) else node.attr]
        if name in private - defined[file]
    ]
    assert not used


def defined_name(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return node.id if isinstance(node, ast.Name) else node.attr
    return ""


def test_no_two_classes_share_a_name():
    nodes = (node for file in FILES for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_every_public_name_is_on_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert not [name for name in jk.__all__ if f"`{name}`" not in page and f"`{name}(" not in page]
