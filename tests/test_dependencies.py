import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PRIVATE = {
    "prefect": (r"(server|events\.worker|logging\.handlers)\b", "calibrant/servers/prefect_internals.py"),
    "mlflow": (r"(server|store|utils|tracking|protos)\b", "calibrant/servers/mlflow_app.py"),
}


@pytest.fixture(scope="module")
def imports():
    """Each dotted name that the source imports, at any depth, with the file that does."""
    found = set()
    for path in (path for folder in ("calibrant", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {(prefix + alias.name, path.relative_to(ROOT).as_posix()) for alias in node.names}
    return found


@pytest.fixture(scope="module")
def declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, project["dependencies"] + extras)}


def test_every_imported_package_is_declared(imports, declared):
    packages = {name.partition(".")[0] for name, _ in imports} - {"calibrant", *sys.stdlib_module_names}
    owners = packages_distributions()
    providers = {name: map(canonicalize_name, owners.get(name, [name])) for name in packages}
    assert "numpy" in packages
    assert [name for name in packages if declared.keys().isdisjoint(providers[name])] == []


@pytest.mark.parametrize("library", PRIVATE)
def test_private_apis_stay_in_one_module_and_their_library_is_capped(imports, declared, library):
    pattern, module = PRIVATE[library]
    assert {file for name, file in imports if re.match(rf"{library}\.({pattern}|(.*\.)?_)", name)} == {module}
    installed = Version(version(library))
    assert installed in declared[library]
    assert f"{installed.major}.{installed.minor + 1}" not in declared[library]
