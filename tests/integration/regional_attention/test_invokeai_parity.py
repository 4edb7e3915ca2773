"""Layout Apply on DiTs, against values that InvokeAI's own code computed."""

from types import SimpleNamespace

import pytest
import torch
from helpers.dit import create_grid_layout, get_tiny_dit
from helpers.layouts import DATA
from helpers.sampling import predict_denoised
from layout_control.layout.geometry.region_masks import rasterize_region_masks
from layout_control.layout.geometry.size import Size
from layout_control.patches.models.base import AttentionCallInfo, AttentionType
from layout_control.patches.models.registry import FAMILIES
from layout_control.patches.regional_attention.joint_attention_mask import build_joint_attention_mask
from safetensors.torch import load_file

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.unet import create_noise

REFERENCE = load_file(DATA / "regional.safetensors")
GRID = Size(8, 12)
PROMPT_LENGTHS = {"prompt 0": 9, "prompt 1": 5, "prompt 2": 7, "prompt 3": 4}
GLOBAL_PROMPT = "prompt 0"
LAYOUTS = {
    "overlap": create_grid_layout(
        GRID, {"prompt 1": (1, 1, 6, 6), "prompt 2": (4, 3, 9, 8), "prompt 3": (10, 0, 12, 2)}
    ),
    "tiled": create_grid_layout(GRID, {"prompt 1": (0, 0, 6, 8), "prompt 2": (6, 0, 12, 8)}),
    "plain": create_grid_layout(GRID, {}),
}
"""By the name that each has in the keys of `REFERENCE`."""


@pytest.mark.parametrize("layout_name", ["overlap", "tiled"])
@pytest.mark.parametrize(
    ("invokeai_family", "model_class"),
    [("flux", "Flux"), ("flux", "Flux2"), ("z_image", "Lumina2"), ("krea2", "Krea2"), ("anima", "Anima")],
)
def test_joint_attention_mask_matches_invokeai(invokeai_family, model_class, layout_name):
    layout = LAYOUTS[layout_name]
    expected = REFERENCE[f"mask.{invokeai_family}.{layout_name}"]
    lengths = list(PROMPT_LENGTHS.values())[: len(layout) + 1]
    shapes = [region.shape for region in layout]
    region_masks = torch.from_numpy(rasterize_region_masks(shapes, [None] * len(layout), GRID))
    attention_type = AttentionType.CROSS if invokeai_family == "anima" else AttentionType.JOINT
    image_offset = sum(lengths) if attention_type is AttentionType.JOINT else 0
    call = AttentionCallInfo(attention_type, GRID, image_offset=image_offset)
    mask = build_joint_attention_mask(
        FAMILIES[model_class].mask_policy, call, region_masks, lengths, torch.ones(len(layout)), *expected.shape
    )
    assert torch.equal(mask.bias[mask.query_classes][:, mask.key_classes] == 0, expected.bool())


def encode_reference_prompt(tokens):
    """Return the seeded conditioning that InvokeAI was given for the text in `tokens["t5xxl"]`."""
    text = tokens["t5xxl"]
    pooled_output = create_noise("pooled" if text == GLOBAL_PROMPT else "other", (1, 8))
    return [[create_noise(text, (1, PROMPT_LENGTHS[text], 24)), {"pooled_output": pooled_output}]]


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_flux_velocity_matches_invokeai(layout_name):
    clip = SimpleNamespace(tokenize=lambda text: {"t5xxl": text}, encode_from_tokens_scheduled=encode_reference_prompt)
    positive = call_node("LayoutControlTextEncode", clip=clip, layout=LAYOUTS[layout_name], text=GLOBAL_PROMPT)[0]
    negative = encode_reference_prompt(clip.tokenize(GLOBAL_PROMPT))
    model = call_node("LayoutControlApply", model=get_tiny_dit("Flux.1"), placement=0)
    x = create_noise("latent", (1, 16, 16, 24))
    sigma = 0.8
    velocity = (x - predict_denoised(model, positive, negative, x, torch.tensor([sigma]))[0]) / sigma
    assert compute_relative_error(velocity, REFERENCE[f"flux.{layout_name}"].view_as(velocity)) < 1e-4
