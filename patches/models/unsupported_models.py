"""Describes a model that the pack cannot mask, and the wiring that does give it a layout."""

from comfy.model_patcher import ModelPatcher

from ...layout.messages import Message

BOX_PROMPT_BUILDERS = {
    "Ideogram4": ("Build JSON Prompt (Ideogram)", "background", "Convert Dictionary to String and CLIP Text Encode"),
    "MOSSImage": ("MOSS-Image Layout Prompt", "prompt", "CLIP Text Encode"),
    "Flux3": ("FLUX 3 Image Layout Prompt", "prompt", "CLIP Text Encode"),
}
"""By class in `comfy.model_base`: core's prompt builder, its input for the caption, and the nodes after it."""
AUDIO_VIDEO_LATENT_FORMATS = ("LTXAV", "MiniMaxH3AV")
"""ComfyUI packs their two streams into one latent without spatial dimensions."""


def describe_model_class(model: ModelPatcher) -> str:
    """Return the class that ComfyUI logs when it loads `model`, and its configuration's if that differs."""
    class_name, config_name = type(model.model).__name__, type(model.model.model_config).__name__
    return class_name if class_name == config_name else f"{class_name} ({config_name})"


def describe_supported_wiring(model: ModelPatcher) -> Message:
    if wiring := BOX_PROMPT_BUILDERS.get(type(model.model).__name__):
        builder, caption_input, encoder_nodes = wiring
        return Message(
            "use_box_prompt",
            "This model takes boxes in its prompt. Connect Layout Export's `elements` and `caption` to `element` and "
            "`{caption_input}` of {builder}, and its output through {encoder_nodes} to `positive`. If the builder has "
            "`width` and `height`, set them to the image's.",
            builder=builder,
            caption_input=caption_input,
            encoder_nodes=encoder_nodes,
        )
    latent_format = model.model.latent_format
    if latent_format.latent_dimensions < 2 or type(latent_format).__name__ in AUDIO_VIDEO_LATENT_FORMATS:
        return Message(
            "describe_positions_in_prompt",
            "ComfyUI cannot mask this model's latent. Use CLIP Text Encode, and describe the positions in the prompt.",
        )
    return Message(
        "use_layout_to_conditioning",
        "Connect the layout to Layout to Conditioning in place of Layout Text Encode, and its output to `positive`. "
        "That runs the model once per region.",
    )
