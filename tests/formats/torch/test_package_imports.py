"""The modules of `graphlab.formats.torch` import each other without cycles."""

import ast
import graphlib

from tests.support.paths import REPOSITORY_ROOT

PACKAGE_NAME = "graphlab.formats.torch"


def find_sibling_imports(path):
    """The modules of the package that `path` imports, at any depth of its code."""
    module_names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if not isinstance(node, ast.ImportFrom):
            continue
        if node.module == PACKAGE_NAME:
            module_names.update(alias.name for alias in node.names)
        elif node.module.startswith(f"{PACKAGE_NAME}."):
            module_names.add(node.module.rpartition(".")[2])
    return module_names


def test_the_package_has_no_import_cycle():
    paths = REPOSITORY_ROOT.joinpath(*PACKAGE_NAME.split(".")).glob("*.py")
    imports_by_module = {path.stem: find_sibling_imports(path) for path in paths}
    assert "archive" in imports_by_module["format"]
    graphlib.TopologicalSorter(imports_by_module).prepare()  # raises CycleError
