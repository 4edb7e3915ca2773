"""Hooks into one forward pass of a UNet."""

from collections.abc import Callable
from typing import Any

from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import forward_timestep_embed
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor, nn

from ...comfyui.wrappers import ModelCall, Options, add_wrapper

type InputTransform = Callable[[Tensor, Options], tuple[Tensor, Options]]
"""Maps the text context and the transformer options to new ones."""
type LayerWrapper = Callable[[nn.Module, Tensor, Options, Callable[[Tensor], Tensor]], Tensor]
"""Takes a layer, its input, the transformer options, and a function that runs the layer."""

LAYER_PATCH_NAME = "forward_timestep_embed_patch"
REFERENCE_WRITER_KEYS = ("ref_write_attn_control_list", "ref_write_adain_control_list")
"""Advanced-ControlNet's transformer options."""


def wrap_unet_inputs(options: Options, key: str, transform: InputTransform) -> Options:
    """Return transformer options under which `transform` runs just before the UNet, after other nodes' wrappers."""

    def wrapper(
        executor: WrapperExecutor,
        x: Tensor,
        timesteps: Tensor,
        context: Tensor,
        y: Tensor | None,
        control: Any,
        options: Options,
        **kwargs: Any,
    ) -> Tensor:
        if not _is_reference_pass(options):
            context, options = transform(context, options)
        return executor(x, timesteps, context, y, control, options, **kwargs)

    return add_wrapper(options, WrappersMP.DIFFUSION_MODEL, key, wrapper)


def add_unet_input_transform(call: ModelCall, key: str, transform: InputTransform) -> ModelCall:
    return call._replace(options=wrap_unet_inputs(call.options, key, transform))


def _is_reference_pass(options: Options) -> bool:
    """Advanced-ControlNet's Reference mode first runs the UNet on its reference image, which has no layout."""
    writers = (writer for key in REFERENCE_WRITER_KEYS for writer in options.get(key, ()))
    return any(not writer.is_context_ref for writer in writers)


def add_layer_wrapper(options: Options, layer_types: type | tuple[type, ...], wrapper: LayerWrapper) -> Options:
    """Return transformer options under which `wrapper` runs around every layer of `layer_types`.

    ComfyUI runs only the first handler that matches, and then does not increment `transformer_index`. Either would
    break GLIGEN and IPAdapter, so this handler goes first, calls the others, and increments the index.
    """

    def handle_layer(layer: nn.Module, x: Tensor, emb: Tensor, context: Tensor, options: Options, *args: Any) -> Tensor:
        other_handlers = [entry for entry in options["patches"][LAYER_PATCH_NAME] if entry[1] is not handle_layer]
        # A snapshot, because gradient checkpointing runs the layer again after the UNet has changed `options`.
        snapshot = {**options, "patches": {**options["patches"], LAYER_PATCH_NAME: other_handlers}}
        x = wrapper(
            layer, x, snapshot, lambda x: forward_timestep_embed([layer], x, emb, context, dict(snapshot), *args)
        )
        if isinstance(layer, SpatialTransformer):
            options["transformer_index"] += 1
        return x

    patches = options.get("patches", {})
    handlers = [(layer_types, handle_layer), *patches.get(LAYER_PATCH_NAME, ())]
    return {**options, "patches": {**patches, LAYER_PATCH_NAME: handlers}}
