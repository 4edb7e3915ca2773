"""Benchmarks: `./run bench NAME`. Importing this loads the host and the pack, for every module in it."""

import atexit
import importlib
import shutil
import sys
import tempfile

from ..comfyui.in_process import get_device_flags, load_comfyui, load_nodes

if "comfy.cli_args" not in sys.modules:
    BASE = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, BASE)
    load_comfyui("--use-pytorch-cross-attention", "--base-directory", BASE, *get_device_flags())
    if sys.orig_argv[1:3] == ["-m", f"{__name__}.gpu"] and not get_device_flags():
        # Dynamic VRAM's library must be loaded before the host's modules are.
        importlib.import_module("comfy_aimdo.control").init()
    load_nodes("hooks")
