"""The table of model families. docs/models.md gives the source of each mask policy."""

from comfy.model_patcher import ModelPatcher

from ...layout.errors import LayoutError
from ...layout.messages import Message
from .base import ENTITY_POLICY, OPEN_POLICY, RESTRICTED_POLICY, Backbone
from .dit import forward_patches, token_layout
from .dit.backbone import DiTBackbone, ModelFamily
from .dit.token_layout import StreamPatterns
from .unet.backbone import UNetBackbone
from .unet.introspection import list_spatial_transformers
from .unsupported_models import describe_model_class, describe_supported_wiring

FLUX_STREAMS = StreamPatterns(
    image=r"img_(in|attn|mlp)|final_layer\.linear", text=r"txt_(in|attn|mlp)", joint=r"single_blocks.*linear\d"
)
Z_IMAGE_STREAMS = StreamPatterns(
    image=r"x_embedder|noise_refiner.*(attention|feed_forward)",
    text=r"cap_embedder|context_refiner",
    joint=r"^layers.*(attention|feed_forward)|final_layer\.linear",
)
KREA_STREAMS = StreamPatterns(image=r"^first", text=r"^txt(fusion|mlp)", joint=r"^blocks.*(attn|mlp)|last\.linear")
ANIMA_STREAMS = StreamPatterns(
    image=r"x_embedder|final_layer\.linear|^blocks\.\d+\.(mlp|self_attn|cross_attn\.(q|output)_proj)",
    text=r"^blocks\.\d+\.cross_attn\.[kv]_proj",
)
QWEN_STREAMS = StreamPatterns(
    image=r"img_(in|mlp)|attn\.to_(q|k|v|out)|proj_out", text=r"txt_(in|mlp)|attn\.(add_|to_add_out)"
)
SD3_STREAMS = StreamPatterns(
    image=r"x_embedder|x_block\.(attn|mlp)|final_layer\.linear", text=r"context_embedder|context_block\.(attn|mlp)"
)
QWEN_21_STREAMS = StreamPatterns(image=r"^img_in|^proj_out", text=r"^txt_in", joint=r"^transformer_blocks")
MINIMAX_STREAMS = StreamPatterns(
    image=r"^video_patch_proj", text=None, joint=r"^blocks\.\d+\.(attn\.(qkv|out)_proj|mlp)"
)
"""Its text refiner runs before sampling, and its distilled output head reads the weights without calling the layer."""
WAN_STREAMS = StreamPatterns(
    image=r"^head\.head|^blocks\.\d+\.(ffn|self_attn|cross_attn\.[qo]$)",
    text=r"^text_embedding|^blocks\.\d+\.cross_attn\.[kv]$",
)

FLUX_1_POLICY = RESTRICTED_POLICY._replace(isolation_end_percent=0.25)
"""3DIS-FLUX isolates the regions for up to 4 of 20 steps, and Regional-Prompting-FLUX for 10 of 24."""
FLUX_1 = ModelFamily(
    "Flux.1",
    FLUX_1_POLICY,
    FLUX_STREAMS,
    ("double_blocks", "single_blocks"),
    patch_options=forward_patches.add_text_locator,
    runs_output_patches=True,
)
WAN = ModelFamily(
    "Wan",
    OPEN_POLICY,
    WAN_STREAMS,
    ("blocks",),
    mask_interval=1,
    get_patch_size=lambda network: network.patch_size[-1],
    supports_video=True,
    create_classifier=token_layout.create_wan_classifier,
    get_offsets=token_layout.get_wan_offsets,
    saved_elements_per_input=22,
)
"""Wan 2.1, and Wan 2.2's two 14B models."""
FAMILIES = {
    "Flux": FLUX_1,
    "Flux2": FLUX_1._replace(
        name="Flux.2",
        mask_policy=RESTRICTED_POLICY._replace(min_background_fraction=0.1),
        mask_interval=1,
        saved_elements_per_input=25,
        min_prompt_length=512,
    ),
    "Lumina2": ModelFamily(
        "Z-Image",
        OPEN_POLICY,
        Z_IMAGE_STREAMS,
        ("layers",),
        create_classifier=token_layout.create_z_image_classifier,
        get_offsets=token_layout.get_z_image_offsets,
        saved_elements_per_input=25,
    ),
    "Krea2": ModelFamily(
        "Krea 2",
        RESTRICTED_POLICY._replace(requires_global_prompt=True),
        KREA_STREAMS,
        ("blocks",),
        get_patch_size=lambda network: network.patch,
        patch_options=forward_patches.add_text_locator,
        runs_output_patches=True,
    ),
    "Anima": ModelFamily(
        "Anima",
        OPEN_POLICY,
        ANIMA_STREAMS,
        ("blocks",),
        get_patch_size=lambda network: network.patch_spatial,
        create_classifier=token_layout.create_cross_attention_classifier,
        saved_elements_per_input=30,
    ),
    "QwenImage": ModelFamily(
        "Qwen-Image",
        ENTITY_POLICY,
        QWEN_STREAMS,
        ("transformer_blocks",),
        mask_interval=1,
        patch_options=forward_patches.add_position_reset,
    ),
    "Chroma": FLUX_1._replace(name="Chroma"),
    "SD3": ModelFamily(
        "SD3", FLUX_1_POLICY, SD3_STREAMS, ("joint_blocks",), patch_options=forward_patches.add_block_indices
    ),
    "QwenImage21": ModelFamily(
        "Qwen-Image 2.1",
        OPEN_POLICY,
        QWEN_21_STREAMS,
        ("transformer_blocks",),
        get_patch_size=lambda _: 1,
        create_classifier=token_layout.create_qwen_21_classifier,
        get_offsets=token_layout.get_qwen_21_offsets,
        patch_options=forward_patches.add_qwen_21_position_shift,
        get_model_inputs=forward_patches.get_qwen_21_inputs,
        patch_text_mask=forward_patches.isolate_qwen_21_prompts,
        saved_elements_per_input=23,
    ),
    "MiniMaxH3Image": ModelFamily(
        "MiniMax H3 Image",
        OPEN_POLICY,
        MINIMAX_STREAMS,
        ("blocks",),
        get_patch_size=lambda network: network.patch_size[-1],
        create_classifier=token_layout.create_minimax_classifier,
        get_offsets=token_layout.get_minimax_offsets,
        get_model_inputs=forward_patches.get_minimax_inputs,
        saved_elements_per_input=24,
    ),
    "WAN21": WAN,
    "WAN22": WAN._replace(name="Wan 2.2 5B"),
}
"""By the exact name of the class in `comfy.model_base`. A subclass, such as Chroma Radiance, may order its tokens
differently, so it does not match."""


def get_model_family(model: ModelPatcher) -> ModelFamily | None:
    """Return None for a UNet and for an unsupported model."""
    return FAMILIES.get(type(model.model).__name__)


def get_model_config_name(model: ModelPatcher) -> str:
    return type(model.model.model_config).__name__


def create_backbone(model: ModelPatcher, node_name: str = "Layout Apply") -> Backbone:
    if family := get_model_family(model):
        return DiTBackbone(family, model.model.diffusion_model)
    if transformers := list_spatial_transformers(model):
        return UNetBackbone(transformers)
    raise LayoutError(
        "unsupported_model",
        "{node_name} does not support `model` of class {model_name}. Remove that node. {remedy}",
        node_name=node_name,
        model_name=describe_model_class(model),
        remedy=describe_supported_wiring(model),
    )


def require_unet(model: ModelPatcher, method_name: str) -> None:
    if list_spatial_transformers(model):
        return
    if family := get_model_family(model):
        model_name, remedy = family.name, Message("use_layout_apply", "Use Layout Apply with KSampler instead.")
    else:
        model_name, remedy = describe_model_class(model), describe_supported_wiring(model)
    raise LayoutError(
        "unet_required",
        "{method_name} needs an SD 1.x, SD 2.x or SDXL model, but `model` is {model_name}. {remedy}",
        method_name=method_name,
        model_name=model_name,
        remedy=remedy,
    )
