"""Runs a ComfyUI server on loopback, with the pack and the toy models, in a separate base directory."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..pack import PACK
from ..paths import COMFYUI_DIRECTORY, ROOT, TOY_ADAPTER, TOY_CUSTOM_NODE, TOY_MODELS, get_toy_lora_path
from .in_process import get_device_flags

PACK_PATHS = ("__init__.py", "pyproject.toml", "layout", "nodes", "patches", "web", "workflows")
LOG_FILE_NAME = "server.log"
MODEL_PATHS_FILE_NAME = "model_paths.yaml"
STARTUP_TIMEOUT_SECONDS = 300


def copy_paths(relative_paths: Sequence[str], source: Path, destination: Path) -> None:
    """Replace `destination` with copies of `relative_paths` in `source`. Windows restricts symbolic links."""
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    for relative_path in relative_paths:
        if (source / relative_path).is_dir():
            shutil.copytree(source / relative_path, destination / relative_path, dirs_exist_ok=True)
        else:
            shutil.copy(source / relative_path, destination)


def prepare_base_directory(base_directory: Path, checkpoint: Path | None = None) -> None:
    """Install the pack and the toy models, and add the directory of `checkpoint` to the model search paths."""
    copy_paths(PACK_PATHS, ROOT, base_directory / "custom_nodes" / PACK)
    copy_paths(["."], TOY_CUSTOM_NODE, base_directory / "custom_nodes" / "small_model")
    paths_by_model_type = {
        "checkpoints": list(TOY_MODELS.values()),
        "layoutdiffuse": [TOY_ADAPTER],
        "loras": [get_toy_lora_path(name, texture) for name in TOY_MODELS for texture in ("dots", "stripes")],
    }
    for model_type, paths in paths_by_model_type.items():
        model_directory = base_directory / "models" / model_type
        model_directory.mkdir(parents=True, exist_ok=True)
        for path in paths:
            shutil.copy(path, model_directory)
    extra_model_paths = {"extra": {"checkpoints": str(checkpoint.resolve().parent)}} if checkpoint else {}
    (base_directory / MODEL_PATHS_FILE_NAME).write_text(json.dumps(extra_model_paths))


def _build_command(base_directory: Path, port: int) -> list[str]:
    model_paths_file = base_directory / MODEL_PATHS_FILE_NAME
    path_flags = ["--base-directory", str(base_directory), "--extra-model-paths-config", str(model_paths_file)]
    network_flags = ["--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    database_flags = ["--database-url", "sqlite:///:memory:"]
    performance_flags = ["--use-pytorch-cross-attention", "--preview-method", "latent2rgb", *get_device_flags()]
    main_script = str(COMFYUI_DIRECTORY / "main.py")
    return [sys.executable, main_script, *path_flags, *network_flags, *database_flags, *performance_flags]


def _resolve_port(port: int) -> int:
    """Return `port`, or a free port if it is 0. Raise `OSError` if it is in use."""
    with socket.socket() as test_socket:
        test_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        test_socket.bind(("127.0.0.1", port))
        return test_socket.getsockname()[1]


def _is_responding(server_url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{server_url}/api/system_stats", timeout=5):
            return True
    except OSError:
        return False


def _wait_for_startup(process: subprocess.Popen[bytes], server_url: str, log_path: Path) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not _is_responding(server_url):
        if process.poll() is not None:
            raise RuntimeError(
                f"ComfyUI exited with code {process.returncode} during startup. "
                f"See the end of {log_path}:\n{log_path.read_text()[-4000:]}"
            )
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"ComfyUI did not respond at {server_url} within {STARTUP_TIMEOUT_SECONDS} s. "
                f"See the end of {log_path}:\n{log_path.read_text()[-4000:]}"
            )
        time.sleep(0.3)


@contextmanager
def run_server(base_directory: Path, port: int = 0, flags: Sequence[str] = ()) -> Iterator[tuple[str, int]]:
    """Yield the server's URL and process id, and kill it on exit. It logs to `LOG_FILE_NAME` in `base_directory`."""
    port = _resolve_port(port)
    server_url = f"http://127.0.0.1:{port}"
    log_path = base_directory / LOG_FILE_NAME
    command = [*_build_command(base_directory, port), *flags]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONSAFEPATH")}
    with log_path.open("w") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, cwd=base_directory, env=environment)
    try:
        _wait_for_startup(process, server_url, log_path)
        yield server_url, process.pid
    finally:
        process.kill()
        process.wait()
