"""Node definitions. Each node has a schema and delegates its work to `patches` or `layout`."""

from comfy_api.latest import ComfyExtension, io

from ..patches.comfyui import monkeypatches
from ..patches.conditioning.concat_average import merge_averaged_layouts, merge_concatenated_layouts
from ..patches.conditioning.region_override import record_word_tokens
from ..patches.sampling_hook import prepare_layout_conds
from . import (
    boxdiff,
    conditioning,
    converters,
    datasets,
    detailing,
    editor,
    editor_routes,
    evaluation,
    fit,
    instruction,
    layout_export,
    layout_import,
    layoutdiffuse,
    layoutdiffuse_training,
    masks,
    preview,
    region_image,
    regional_attention,
    regional_lora,
    regions,
)

NODE_MODULES = (
    editor,
    regions,
    layout_import,
    layout_export,
    instruction,
    converters,
    fit,
    preview,
    masks,
    detailing,
    conditioning,
    region_image,
    regional_attention,
    regional_lora,
    boxdiff,
    layoutdiffuse,
    layoutdiffuse_training,
    evaluation,
    datasets,
)


class LayoutControlExtension(ComfyExtension):
    async def on_load(self) -> None:
        layoutdiffuse.register_model_directories()
        monkeypatches.install_post_hook(monkeypatches.CONDITIONING_CONCAT, merge_concatenated_layouts)
        monkeypatches.install_post_hook(monkeypatches.CONDITIONING_AVERAGE, merge_averaged_layouts)
        monkeypatches.install_post_hook(monkeypatches.CLIP_ENCODE, record_word_tokens)
        monkeypatches.install_post_hook(monkeypatches.PREPARE_MODEL_PATCHER, prepare_layout_conds)
        editor_routes.register_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in NODE_MODULES for node in module.NODES]
