"""The pack's declared dependencies, and the installer's warning about CPU-only torch builds."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tools.comfyui.install import get_cpu_only_warning
from tools.comfyui.server import PACK_PATHS
from tools.paths import COMFYUI_DIRECTORY, ROOT


def parse_distribution_names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower() for line in requirements if line.strip()}


def find_imported_modules(path):
    """Yield the top-level module of each absolute import in the file."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_requirements_declare_every_third_party_import():
    paths = [ROOT / "__init__.py", *(path for name in (*PACK_PATHS, "docs") for path in (ROOT / name).rglob("*.py"))]
    imported_modules = {module for path in paths for module in find_imported_modules(path)}
    comfyui_modules = {
        path.stem for path in COMFYUI_DIRECTORY.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))
    }
    third_party_modules = imported_modules - sys.stdlib_module_names - comfyui_modules
    assert {"PIL", "scipy", "yaml"} <= third_party_modules

    requirements = (ROOT / "requirements.txt").read_text().splitlines()
    required_names = parse_distribution_names(requirements)
    distributions_by_module = packages_distributions()
    for module in third_party_modules:
        assert parse_distribution_names(distributions_by_module.get(module, [])) & required_names, module
    # pyproject.toml omits torch: users install the build for their GPU, which an installer must not replace.
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {"torch", *dependencies} == set(requirements)


@pytest.mark.parametrize(
    ("version_file_text", "is_cpu_only"),
    [
        ("__version__ = '2.9.0+cpu'\ncuda: Optional[str] = None\nhip: Optional[str] = None\nxpu = None", True),
        ("__version__ = '2.9.0+cu128'\ncuda: Optional[str] = '12.8'\nhip: Optional[str] = None", False),
        ("cuda = None\nhip = '6.4'", False),
        ("cuda: Optional[str] = None\nxpu: Optional[str] = '20250101'", False),
    ],
)
def test_get_cpu_only_warning_detects_cpu_build_on_windows(tmp_path, version_file_text, is_cpu_only):
    torch_directory = tmp_path / "Lib" / "site-packages" / "torch"
    torch_directory.mkdir(parents=True)
    (torch_directory / "version.py").write_text(version_file_text)
    uninstall_command = f'"{tmp_path / "Scripts" / "python.exe"}" -m pip uninstall torch'
    assert (uninstall_command in (get_cpu_only_warning(tmp_path) or "")) == is_cpu_only
