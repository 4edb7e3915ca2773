"""Finds ComfyUI's nodes that take and return a MODEL, and builds inputs under which each has a visible effect."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import comfy.model_patcher
import comfy.ops
import folder_paths
import nodes
import torch
import torch.nn.functional as F
from layout_control.patches.models.registry import get_model_family

from helpers.dit import get_tiny_context_dim
from helpers.lora import save_lora
from helpers.sampling import load_core_nodes
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES, build_tiny_dit
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import build_unet, create_conditioning, create_noise, create_weight, fill_weights

UNET_CONFIGS = {
    "SD 1.5": {
        "family": "SD15",
        "channels": 32,
        "channel_mult": [1, 2, 4],
        "num_res_blocks": [1] * 3,
        "transformer_depth": [1] * 3,
        "transformer_depth_output": [0, 1] * 3,
    },
    "SDXL": {
        "family": "SDXL",
        "channels": 64,
        "transformer_depth": [0, 0, 1, 1, 1, 1],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [0] * 3 + [1] * 6,
    },
}
DIT_FAMILIES = [name for name, entry in ARCHITECTURES.items() if entry.is_available and name != "Wan 2.2 5B"]
"""Wan 2.2 5B has the same network class as Wan."""
CPU = torch.device("cpu")
LAYER_OPTIONS = {"operations": comfy.ops.manual_cast, "device": CPU, "dtype": torch.float32}


def get_input_specs(node_id):
    return nodes.NODE_CLASS_MAPPINGS[node_id].INPUT_TYPES()["required"]


@cache
def find_model_nodes():
    """Return one node id per implementation. The model-specific merge nodes differ only in their input names."""
    load_core_nodes()
    node_ids = {}
    for node_id, node in sorted(nodes.NODE_CLASS_MAPPINGS.items()):
        is_core = not node.__module__.startswith(("layout_control", "tools"))
        if (
            is_core
            and "MODEL" in node.RETURN_TYPES
            and any(spec[0] == "MODEL" for spec in get_input_specs(node_id).values())
        ):
            node_ids.setdefault(getattr(node, node.FUNCTION) if node_id.startswith("ModelMerge") else node_id, node_id)
    return list(node_ids.values())


def build_model(family):
    """Return a model that is small enough for thousands of runs. A DiT has two blocks in each list."""
    if family in UNET_CONFIGS:
        return build_unet(**UNET_CONFIGS[family])
    # Anima's text adapter has almost all of its weights, and never runs for a prompt without `t5xxl_ids`.
    with patch("comfy.ldm.anima.model.LLMAdapter", torch.nn.Identity):
        model = build_tiny_dit(family)
    for attribute in get_model_family(model).block_attributes:
        del getattr(model.model.diffusion_model, attribute)[1]  # SD3's last block differs from the others.
    return model


# Not shared with `get_tiny_dit`, because a node's weight patches stay applied until the model is next loaded.
get_model = cache(build_model)


@cache
@torch.inference_mode()
def get_second_model(family, is_difference=False):
    """Return the `model2` of a merge: `get_model(family)` plus a seeded difference, or that difference alone."""
    model = build_model(family)
    for key, weight in model.model.diffusion_model.state_dict().items():
        if is_difference:
            weight.zero_()
        weight.add_(0.3 * create_weight(f"second {key}", weight.shape))
    return model


@cache
def create_family_lora(family, name):
    return create_lora(get_model(family), name, lambda layer: ".0." in layer, size=0.3)


@cache
def save_family_lora(family, name):
    return save_lora(create_family_lora(family, name))


class SeededVAE(NamedTuple):
    """The methods of a VAE that the control nodes call. It encodes 8 x 8 pixels as one latent position."""

    channel_count: int
    has_frames: bool = False

    def encode(self, image):
        pooled = F.avg_pool2d(image.movedim(-1, 1), 8)
        latent = F.conv2d(pooled, create_weight("encoder", (self.channel_count, 3, 1, 1)))
        return latent[:, :, None] if self.has_frames else latent

    def spacial_compression_encode(self):
        return 8


def create_model_patch(network):
    with torch.inference_mode():
        fill_weights(network)
    return comfy.model_patcher.ModelPatcher(network, CPU, CPU)


def create_image():
    return create_noise("image", (1, 128, 128, 3)).sigmoid()


def create_qwen_control_inputs(_):
    from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet

    network = QwenImageBlockWiseControlNet(num_layers=3, dim=64, **LAYER_OPTIONS)
    return {"model_patch": create_model_patch(network), "vae": SeededVAE(16, has_frames=True), "image": create_image()}


def create_z_image_control_inputs(_):
    from comfy.ldm.lumina.controlnet import ZImage_Control

    network = ZImage_Control(dim=256, n_heads=2, n_kv_heads=2, n_control_layers=2, **LAYER_OPTIONS)
    return {"model_patch": create_model_patch(network), "vae": SeededVAE(16), "image": create_image()}


def create_uso_inputs(_):
    from comfy_extras.nodes_model_patch import SigLIPMultiFeatProjModel

    network = SigLIPMultiFeatProjModel(4, 5, 8, 64, **LAYER_OPTIONS)
    states = create_noise("siglip", (1, 20, 4, 8))
    features = SimpleNamespace(all_hidden_states=states, penultimate_hidden_states=states[:, -2])
    return {"model_patch": create_model_patch(network), "clip_vision_output": features}


def create_lllite_inputs(_):
    from comfy.ldm.anima.lllite import AnimaLLLite

    shapes = {f"lllite_conditioning1.{name}.weight": (16, 3) for name in ("conv1", "conv3", "proj")}
    for layer in ("self_attn_q_proj", "cross_attn_q_proj", "mlp_layer1"):
        shapes[f"lllite_dit_blocks_0_{layer}.down.weight"] = (8, 96)
        shapes[f"lllite_dit_blocks_0_{layer}.cond_to_film.weight"] = (16, 16)
    network = AnimaLLLite({key: torch.empty(shape) for key, shape in shapes.items()}, {}, **LAYER_OPTIONS)
    return {"model_patch": create_model_patch(network), "image": create_image()}


def create_supir_inputs(_):
    """One adapter for the middle block and each skip connection of the narrow SDXL, and one for each upsampler."""
    from comfy.ldm.supir.supir_modules import GLVControl, ZeroCrossAttn, ZeroSFT

    skip_widths = [64] * 4 + [128] * 3 + [256] * 3
    hidden_widths = [64] * 2 + [128] * 3 + [256] * 4 + [0]
    adapters = [
        ZeroSFT(skip, skip, hidden, **LAYER_OPTIONS) for skip, hidden in zip(skip_widths, hidden_widths, strict=True)
    ]
    for index in (6, 3):
        adapters.insert(index, ZeroCrossAttn(skip_widths[index], hidden_widths[index], **LAYER_OPTIONS))
    network = torch.nn.Module()
    network.project_modules = torch.nn.ModuleList(adapters)
    network.control_model = GLVControl(model_channels=64, transformer_depth=(1, 1, 1), **LAYER_OPTIONS)
    return {"model_patch": create_model_patch(network), "vae": SeededVAE(4), "image": create_image(), "restore_cfg": 0}


def create_hypernetwork_inputs(_):
    path = Path(folder_paths.get_folder_paths("hypernetworks")[0], "seeded.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    layer = {"linear.weight": create_weight("hypernetwork", (768, 768)), "linear.bias": torch.zeros(768)}
    torch.save({768: [layer, layer]}, path)
    return {"hypernetwork_name": path.name}


def create_lora_inputs(family):
    return {"lora_name": save_family_lora(family, "core"), "clip": None, "strength_clip": 0}


def create_perp_neg_inputs(family):
    return {"empty_conditioning": create_prompt(family, "empty")}


@cache
def create_prompt(family, name):
    if family in UNET_CONFIGS:
        return create_conditioning(get_model(family), name)
    context = 4 * create_noise(name, (1, 12, get_tiny_context_dim(family)))
    return [[context, {"pooled_output": create_noise("pooled", (1, 8))}]]


class Scenario(NamedTuple):
    """The settings of a sampling run in which a node has a measurable effect."""

    steps: int = 1
    cfg: float = 3.0
    batch_size: int = 1
    has_reference: bool = False
    has_noise_mask: bool = False


class NodeSetup(NamedTuple):
    """How to test a node: widget values, a function that returns its other inputs, the run and the model families."""

    values: dict = {}
    create_inputs: Callable = lambda family: {}
    scenario: Scenario = Scenario()
    families: tuple = ("SD 1.5", *DIT_FAMILIES)


SKIP_LAYER_SETUP = NodeSetup(
    {"layers": "1", "double_layers": "1", "single_layers": "1", "start_percent": 0, "end_percent": 1}
)
CACHE_SETUP = NodeSetup({"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0}, scenario=Scenario(steps=4))
REPRESENTATIVE_FAMILIES = ("SD 1.5", "Flux.1")
SETUPS = {
    # These change only weights, as ModelMergeSimple does, and patching every weight is slow.
    **dict.fromkeys(
        ["ModelMergeAdd", "ModelMergeSubtract", "ModelMergeAuraflow", "ModelMergeBlocks", "ModelMergeMiniMaxH3"],
        NodeSetup({"multiplier": 3.0}, families=REPRESENTATIVE_FAMILIES),
    ),
    **dict.fromkeys(
        ["LoraLoader", "LoraLoaderModelOnly", "LoraLoaderBypass", "LoraLoaderBypassModelOnly"],
        NodeSetup(create_inputs=create_lora_inputs),
    ),
    **dict.fromkeys(["SkipLayerGuidanceDiT", "SkipLayerGuidanceDiTSimple", "SkipLayerGuidanceSD3"], SKIP_LAYER_SETUP),
    **dict.fromkeys(["EasyCache", "LazyCache", "ForecastCache"], CACHE_SETUP),
    **dict.fromkeys(["CFGZeroStar", "Mahiro", "RescaleCFG"], NodeSetup(scenario=Scenario(cfg=12.0))),
    **dict.fromkeys(["UNetSelfAttentionMultiply", "UNetCrossAttentionMultiply"], NodeSetup({"v": 1.5})),
    **dict.fromkeys(["VideoLinearCFGGuidance", "VideoTriangleCFGGuidance"], NodeSetup(scenario=Scenario(batch_size=2))),
    "AnimaLLLiteApply": NodeSetup(create_inputs=create_lllite_inputs, families=("Anima",)),
    "BlockSparseAttention": NodeSetup({"selection": {"selection": "sol-attn", "tau": 1.3}}),
    "FreSca": NodeSetup({"freq_cutoff": 2}),
    "ModelNoiseScale": NodeSetup({"noise_scale": 1.5}),
    "ModelSamplingStableCascade": NodeSetup(families=("SD 1.5",)),
    "TorchCompileModel": NodeSetup({"backend": "eager"}),
    "CFGOverride": NodeSetup({"cfg": 1.5}),
    "ContextWindowsManual": NodeSetup({"context_length": 2, "context_overlap": 1}, scenario=Scenario(batch_size=3)),
    # Its first step denoises only the last column, which is outside the regions.
    "DifferentialDiffusion": NodeSetup(scenario=Scenario(steps=2, has_noise_mask=True)),
    "Epsilon Scaling": NodeSetup({"scaling_factor": 1.3}),
    "FluxKVCache": NodeSetup(scenario=Scenario(steps=2, has_reference=True)),
    "HypernetworkLoader": NodeSetup(create_inputs=create_hypernetwork_inputs),
    "HyperTile": NodeSetup({"tile_size": 64, "swap_size": 1}),
    "LatentApplyOperationCFG": NodeSetup(
        create_inputs=lambda _: {"operation": call_node("LatentOperationTonemapReinhard", multiplier=0.5)}
    ),
    "LoadLoraModel": NodeSetup(
        create_inputs=lambda family: {"loras": [{**create_lora_inputs(family), "strength": 1.0, "enabled": True}]}
    ),
    "LoraModelLoader": NodeSetup(create_inputs=lambda family: {"lora": create_family_lora(family, "core")}),
    "ModelComputeDtype": NodeSetup({"dtype": "bf16"}),
    "ModelSamplingDiscrete": NodeSetup({"sampling": "v_prediction"}),
    "PerpNeg": NodeSetup(create_inputs=create_perp_neg_inputs),
    "QwenImageDiffsynthControlnet": NodeSetup(create_inputs=create_qwen_control_inputs, families=("Qwen-Image",)),
    "SUPIRApply": NodeSetup(create_inputs=create_supir_inputs, families=("SDXL",)),
    "ScaleROPE": NodeSetup({"scale_x": 2.0}),
    "TemporalScoreRescaling": NodeSetup({"tsr_k": 2.0}),
    "USOStyleReference": NodeSetup(create_inputs=create_uso_inputs, scenario=Scenario(cfg=1.0), families=("Flux.1",)),
    "ZImageFunControlnet": NodeSetup(create_inputs=create_z_image_control_inputs, families=("Z-Image",)),
}


def get_setup(node_id):
    return SETUPS.get(node_id, NodeSetup())


def get_combo_options(input_type, input_options):
    """Return a combo's values, in either of ComfyUI's two formats, or None for another type of input."""
    if isinstance(input_type, (list, tuple)):
        return input_type
    return input_options.get("options") if input_type == "COMBO" else None


def create_node_inputs(node_id, family):
    """Return the node's inputs other than its first model. A combo without a default gets its first option."""
    required_specs = get_input_specs(node_id)
    inputs = {}
    for name, spec in required_specs.items():
        input_type = spec[0]
        input_options = spec[1] if len(spec) > 1 else {}
        combo_options = get_combo_options(input_type, input_options)
        if combo_options and "default" not in input_options:
            inputs[name] = combo_options[0]
        elif name == "model2":
            inputs[name] = get_second_model(family, is_difference=node_id == "ModelMergeAdd")
        elif input_type == "FLOAT" and "model2" in required_specs:
            inputs[name] = 0.5
    all_specs = required_specs | nodes.NODE_CLASS_MAPPINGS[node_id].INPUT_TYPES().get("optional", {})
    setup = get_setup(node_id)
    setup_inputs = setup.values | setup.create_inputs(family)
    return inputs | {name: value for name, value in setup_inputs.items() if name in all_specs}


def apply_node(node_id, model, inputs):
    """Return the node's MODEL output."""
    if "model2" in inputs:
        # A merge calls `state_dict` once per weight, only to check that the key exists, which takes quadratic time.
        with patch.object(model.model, "state_dict", model.model.state_dict().copy):
            return call_node(node_id, model1=model, **inputs)
    output = call_node(node_id, model=model, **inputs)
    if isinstance(output, tuple):
        return output[nodes.NODE_CLASS_MAPPINGS[node_id].RETURN_TYPES.index("MODEL")]
    return output
