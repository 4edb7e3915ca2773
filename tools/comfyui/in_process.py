"""Loads ComfyUI and the pack into the current process, for tests, training and benchmarks."""

import asyncio
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..pack import import_pack
from ..paths import COMFYUI_DIRECTORY

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import CLIP, VAE


def get_device_flags() -> list[str]:
    """Return the ComfyUI flags that select the CPU if no GPU is available."""
    return [] if torch.cuda.is_available() or torch.backends.mps.is_available() else ["--cpu"]


def load_comfyui(*flags: str) -> None:
    """Make ComfyUI importable with command-line `flags`. Call it first: `comfy` modules read the flags on import."""
    # First on the path, because the pack's `nodes/` has the same module name as ComfyUI's `nodes.py`.
    sys.path.insert(0, str(COMFYUI_DIRECTORY))
    cli_args = importlib.import_module("comfy.cli_args")
    cli_args.parser.parse_args(flags, namespace=cli_args.args)
    # Random weights produce denormal floats, which are very slow.
    torch.set_flush_denormal(True)


def load_nodes(*core_modules: str) -> None:
    """Register the pack's nodes, the toy models, and `comfy_extras/nodes_<name>.py` for each of `core_modules`."""
    pack = import_pack()
    comfyui_nodes = importlib.import_module("nodes")
    # The only import against the layer order of `tools`. It registers the toy architectures with ComfyUI.
    importlib.import_module("..toy_models.custom_node", __package__)
    vars(importlib.import_module("comfy.utils"))["PROGRESS_BAR_ENABLED"] = False

    async def register_nodes() -> None:
        extension = await pack.comfy_entrypoint()
        await extension.on_load()
        for node_class in await extension.get_node_list():
            comfyui_nodes.NODE_CLASS_MAPPINGS[node_class.GET_SCHEMA().node_id] = node_class
        for name in core_modules:
            module_path = COMFYUI_DIRECTORY / "comfy_extras" / f"nodes_{name}.py"
            await comfyui_nodes.load_custom_node(str(module_path), module_parent="comfy_extras")

    asyncio.run(register_nodes())


@torch.inference_mode()
def call_node(node_id: str, /, **inputs: Any) -> Any:
    """Execute a node as ComfyUI does, with defaults for omitted inputs. Return its output, or a tuple of several."""
    node_class = sys.modules["nodes"].NODE_CLASS_MAPPINGS[node_id]
    defaults = {
        name: spec[1]["default"]
        for name, spec in node_class.INPUT_TYPES()["required"].items()
        if len(spec) > 1 and "default" in spec[1]
    }
    node = node_class.PREPARE_CLASS_CLONE(None) if hasattr(node_class, "PREPARE_CLASS_CLONE") else node_class()
    result = getattr(node, node_class.FUNCTION)(**defaults | inputs)
    outputs = getattr(result, "args", result)
    return outputs[0] if len(outputs) == 1 else outputs


def load_checkpoint(path: Path) -> tuple["ModelPatcher", "CLIP", "VAE"]:
    """Return the outputs of the core Load Checkpoint node for `path`."""
    sys.modules["folder_paths"].add_model_folder_path("checkpoints", str(path.resolve().parent), is_default=True)
    model, clip, vae = call_node("CheckpointLoaderSimple", ckpt_name=path.name)
    return model, clip, vae
