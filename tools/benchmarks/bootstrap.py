"""Start-up of a benchmark command.

ComfyUI reads its command line on import, and the pack is not importable until it is registered. Each command therefore
calls `initialize_comfyui` above its other imports, and only when it runs as `__main__`.
"""

import atexit
import importlib
import shutil
import tempfile

from ..comfyui.in_process import get_device_flags, load_comfyui, load_nodes


def initialize_comfyui(*, dynamic_vram: bool = False) -> None:
    """Load ComfyUI and the pack into this process, with a temporary base directory that is removed on exit."""
    base_directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, base_directory)
    device_flags = get_device_flags()
    load_comfyui("--use-pytorch-cross-attention", "--base-directory", base_directory, *device_flags)
    if dynamic_vram and "--cpu" not in device_flags:
        # The dynamic VRAM library must be loaded before ComfyUI's model management is imported.
        importlib.import_module("comfy_aimdo.control").init()
    load_nodes("hooks", "mask")
