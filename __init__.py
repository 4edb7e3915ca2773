"""Layout Control: the entry point that ComfyUI calls."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from comfy_api.latest import ComfyExtension

WEB_DIRECTORY = "web"
MIN_COMFYUI_VERSION = (0, 30)


async def comfy_entrypoint() -> "ComfyExtension":
    from comfyui_version import __version__ as version

    if tuple(map(int, version.split(".")[:2])) < MIN_COMFYUI_VERSION:
        raise RuntimeError(f"Layout Control needs ComfyUI 0.30 or later, and this is {version}. Update ComfyUI.")
    from .nodes import LayoutControlExtension

    return LayoutControlExtension()
