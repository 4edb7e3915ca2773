"""Runs the linters, the type checker and all tests. With arguments, it runs only pytest, with those arguments."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .comfyui.server import PACK_PATHS, copy_paths
from .pack import PACK
from .paths import CACHE, ROOT

CONFIG_FILE = ROOT / "pyproject.toml"
PARALLEL_OPTIONS = ("--numprocesses=2", "--dist=loadfile")


def _run_module(*arguments: str | Path, cwd: Path = ROOT) -> bool:
    return subprocess.call([sys.executable, "-m", *arguments], cwd=cwd) == 0


def _run_eslint() -> bool:
    if not (npm := shutil.which("npm")):
        print("ESLint needs `npm`, which is not on PATH. Install Node.js 26.")
        return False
    if not (ROOT / "node_modules").exists():
        subprocess.run([npm, "install", "--silent", "--no-package-lock"], cwd=ROOT, check=True)
    return subprocess.call([npm, "run", "--silent", "lint"], cwd=ROOT) == 0


def run_static_checks() -> dict[str, bool]:
    """Return whether each check passed. mypy and import-linter get a copy in which the pack has a module's name."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "source")
        copy_paths(["tools", "docs"], ROOT, source)
        copy_paths(PACK_PATHS, ROOT, source / PACK)
        mypy_options = ("--explicit-package-bases", "--config-file", CONFIG_FILE, "--cache-dir", CACHE / "mypy")
        import_linter = Path(sys.executable).with_name("lint-imports")
        return {
            "ruff check": _run_module("ruff", "check", "."),
            "ruff format": _run_module("ruff", "format", "--check", "."),
            "mypy": _run_module("mypy", *mypy_options, PACK, "tools", "docs", cwd=source),
            "import-linter": subprocess.call([import_linter, CONFIG_FILE, "--no-cache", "--no-logo"], cwd=source) == 0,
            "ESLint": _run_eslint(),
        }


def run_pytest(arguments: Sequence[str]) -> bool:
    """Tests are distributed by file, so one file runs in one process."""
    file_count = sum(".py" in argument for argument in arguments)
    return _run_module("pytest", "-q", "-rs", *(() if file_count == 1 else PARALLEL_OPTIONS), *arguments)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # two workers with one thread each are faster than one worker with two
    arguments = sys.argv[1:]
    results = {} if arguments else run_static_checks()
    results["pytest"] = run_pytest(arguments)
    if failed_checks := [name for name, has_passed in results.items() if not has_passed]:
        raise SystemExit(f"Failed: {', '.join(failed_checks)}")


if __name__ == "__main__":
    main()
