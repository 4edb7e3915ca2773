"""Rejects, before the first step, the core nodes under which a layout cannot reach a transformer's image tokens."""

from ...layout.errors import LayoutError
from ..comfyui.sampling_context import SamplingContext
from .registry import get_model_family


def has_seamless_tiling(sampling: SamplingContext) -> bool:
    """Return whether Seamless Tiling is active. A UNet ignores that node."""
    is_enabled = sampling.model_options["transformer_options"].get("seamless_tiling")
    return bool(is_enabled and get_model_family(sampling.guider.model_patcher))


def reject_seamless_tiling(sampling: SamplingContext) -> None:
    """ComfyUI computes the image tokens' wrapped attention before it calls any override."""
    if has_seamless_tiling(sampling):
        raise LayoutError(
            "seamless_tiling_unsupported",
            "Seamless Tiling replaces this model's attention, so Layout Apply cannot mask it. "
            "Remove Seamless Tiling, or use Layout to Conditioning instead of Layout Text Encode and Layout Apply.",
        )


def reject_view_grid(sampling: SamplingContext, node_name: str) -> None:
    if any(cond.get(key) is not None for cond in sampling.iter_conds() for key in ("view_grid", "token_masks")):
        raise LayoutError(
            "view_grid_unsupported",
            "UltraTex Conditioning merges the batch into one `view_grid` and drops image tokens, so {node_name} "
            "cannot locate its regions. Remove either UltraTex Conditioning or {node_name}.",
            node_name=node_name,
        )
