"""The error for a model that the pack cannot mask names its class and the wiring that works."""

import comfy.model_base
import comfy.supported_models
import nodes
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from helpers.messages import raises_layout_error
from helpers.sampling import load_core_nodes
from layout_control.patches.models.unsupported_models import BOX_PROMPT_BUILDERS

from tools.comfyui.in_process import call_node


def create_empty_model(class_name, config_name):
    """Return a model of ComfyUI's classes without layers."""
    if not hasattr(comfy.model_base, class_name):
        pytest.skip(f"This ComfyUI has no {class_name}.")
    model_class, config_class = getattr(comfy.model_base, class_name), getattr(comfy.supported_models, config_name)
    model = model_class.__new__(model_class)
    torch.nn.Module.__init__(model)
    model.diffusion_model, model.model_config = torch.nn.Module(), config_class.__new__(config_class)
    model.latent_format = config_class.latent_format()
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize(
    ("class_name", "config_name", "model_name", "remedy_code"),
    [
        ("HiDream", "HiDream", "HiDream", "use_layout_to_conditioning"),
        ("WAN21_CausalAR", "WAN21_CausalAR_T2V", "WAN21_CausalAR (WAN21_CausalAR_T2V)", "use_layout_to_conditioning"),
        ("StableAudio1", "StableAudio", "StableAudio1 (StableAudio)", "describe_positions_in_prompt"),
        *((name, name, name, "describe_positions_in_prompt") for name in ("LTXAV", "MiniMaxH3")),
        *((name, name, name, "use_box_prompt") for name in ("Ideogram4", "MOSSImage", "Flux3")),
    ],
)
def test_apply_nodes_name_model_class_and_wiring(class_name, config_name, model_name, remedy_code):
    model = create_empty_model(class_name, config_name)
    for node_id, node_name in (("LayoutControlApply", "Layout Apply"), ("BoxDiffApply", "BoxDiff Apply")):
        with raises_layout_error("unsupported_model", node_name=node_name, model_name=model_name) as raised:
            call_node(node_id, model=model)
        assert raised.value.fields["remedy"].code == remedy_code


@pytest.mark.parametrize("class_name", BOX_PROMPT_BUILDERS)
def test_box_prompt_wiring_names_inputs_of_core_node(class_name):
    if not hasattr(comfy.model_base, "Flux3"):
        pytest.skip("This ComfyUI predates the current prompt builders.")
    load_core_nodes()
    builder, caption_input, _ = BOX_PROMPT_BUILDERS[class_name]
    (node_id,) = (node_id for node_id, name in nodes.NODE_DISPLAY_NAME_MAPPINGS.items() if name == builder)
    input_specs = nodes.NODE_CLASS_MAPPINGS[node_id].INPUT_TYPES()
    assert {"element", caption_input} <= {*input_specs["required"], *input_specs.get("optional", ())}
