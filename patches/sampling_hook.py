"""Runs before every sampling run, because a layout can reach a sampler whose model has none of the pack's patches."""

from typing import Any, NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy_execution.graph_utils import is_link
from torch import Tensor

from ..layout.errors import LayoutError
from ..layout.regions import Layout
from .background_fill import sample_with_background_fill
from .comfyui import keys
from .comfyui.crop_detection import detach_coordinate_grid
from .comfyui.memory import CondGroups
from .comfyui.notifications import get_running_node
from .comfyui.run_wrappers import insert_wrapper
from .comfyui.sampling_context import SamplingContext, create_sampler_wrapper
from .comfyui.wrappers import Options
from .diagnostics import warn_if_model_unpatched
from .image_insertion import install_image_insertion
from .models.registry import get_model_family


class _AppliedLayouts(NamedTuple):
    prompt_id: str | None
    layouts: set[Layout]


_APPLIED_LAYOUTS: dict[str | None, _AppliedLayouts] = {}
"""By sampler node id, for the last prompt in which that node ran. ComfyUI may cache its result for later prompts.

The id is None when a script calls the samplers.
"""


def prepare_layout_conds(_: None, model: ModelPatcher, cond_groups: CondGroups, model_options: Options) -> None:
    """The post-hook of `prepare_model_patcher`. It changes nothing unless a conditioning comes from this pack."""
    conds = [cond for group in cond_groups.values() for cond in group]
    for cond in conds:
        detach_coordinate_grid(cond)
    if any(keys.MASKED_CONDITIONING in cond for cond in conds):
        insert_wrapper(model_options, WrappersMP.OUTER_SAMPLE, keys.DIAGNOSTICS, _require_image_latent)
    layouts = {cond[keys.LAYOUT].layout for cond in conds if keys.LAYOUT in cond}
    if not layouts:
        return
    install_image_insertion(cond_groups, model_options)
    if any(keys.SOURCE_LAYOUT in cond for cond in conds):
        wrapper = create_sampler_wrapper(sample_with_background_fill)
        insert_wrapper(model_options, WrappersMP.SAMPLER_SAMPLE, keys.BACKGROUND_FILL, wrapper)
    has_regional_attention = _has_sampler_wrapper(model, keys.REGIONAL_ATTENTION)
    has_adapter = _has_sampler_wrapper(model, keys.LAYOUTDIFFUSE)
    has_regional_loras = _has_sampler_wrapper(model, keys.REGIONAL_LORA)
    upstream_records = [_APPLIED_LAYOUTS[node_id] for node_id in _get_upstream_node_ids() & _APPLIED_LAYOUTS.keys()]
    applied_upstream = {layout for layout in layouts if any(layout in record.layouts for record in upstream_records)}
    is_applied = has_regional_attention or has_adapter or any("gligen" in cond for cond in conds)
    _record_applied_layouts(layouts if is_applied else applied_upstream)

    def warn_and_sample(sampling: SamplingContext) -> Tensor:
        # A second pass on the unpatched model is a common choice. But on a transformer, only the regional prompts
        # name the objects, so a later part of a split run would lose them.
        loses_objects = sampling.is_continuation and get_model_family(sampling.guider.model_patcher) is not None
        if sampling.starts_from_noise or loses_objects or layouts != applied_upstream:
            warn_if_model_unpatched(sampling, has_adapter=has_adapter, has_regional_loras=has_regional_loras)
        return sampling.run_sampler()

    if not has_regional_attention:
        insert_wrapper(
            model_options, WrappersMP.SAMPLER_SAMPLE, keys.DIAGNOSTICS, create_sampler_wrapper(warn_and_sample)
        )


def _has_sampler_wrapper(model: ModelPatcher, key: str) -> bool:
    return bool(model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, key))


def _record_applied_layouts(layouts: set[Layout]) -> None:
    running = get_running_node()
    node_id, prompt_id = (running.node_id, running.prompt_id) if running else (None, None)
    previous = _APPLIED_LAYOUTS.get(node_id)
    if running and previous and previous.prompt_id == prompt_id:  # a node samples once per item of a list
        previous.layouts.update(layouts)
    else:
        _APPLIED_LAYOUTS[node_id] = _AppliedLayouts(prompt_id, set(layouts))


def _get_upstream_node_ids() -> set[str | None]:
    """Return the ids of all nodes that the running node depends on, or {None} outside a server."""
    if not (running := get_running_node()):
        return {None}
    upstream_ids: set[str | None] = set()
    pending_ids = [running.node_id]
    while pending_ids:
        inputs = running.prompt.get(pending_ids.pop(), {}).get("inputs", {})
        source_ids = {value[0] for value in inputs.values() if is_link(value)} - upstream_ids
        upstream_ids |= source_ids
        pending_ids += source_ids
    return upstream_ids


def _require_image_latent(executor: WrapperExecutor, noise: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if noise.ndim < 4:
        raise LayoutError(
            "packed_latent_unsupported",
            "Layout to Conditioning cannot mask a latent of shape {shape}, which has no spatial dimensions. Models "
            "that generate audio, such as LTX-2 and MiniMax H3 video, use such a latent. Use CLIP Text Encode, and "
            "describe the positions in the prompt.",
            shape=tuple(noise.shape),
        )
    return executor(noise, *args, **kwargs)
