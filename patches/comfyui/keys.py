"""Every key under which the pack stores something in ComfyUI's dictionaries."""

# In a conditioning's extras.
LAYOUT = "layout_control"
"""A `LayoutConditioning`."""
SOURCE_LAYOUT = "layout_control_source_layout"
"""The `Layout` of the image that is being edited."""
MASKED_CONDITIONING = "layout_control_masked"
"""Marks the output of Layout to Conditioning."""
COORDINATE_GRID = "layout_control_coordinate_grid"
"""The coordinate grid after it is detached from `mask`. None until then."""

# In a cond's `model_conds`. They are removed before the model is called.
COND_INDEX = "layout_control_cond_index"
NO_BATCHING = "layout_control_no_batching"

# In `transformer_options`.
FORWARD_CONTEXT = "layout_control_forward_context"
"""A `ForwardContext`."""
ATTENTION_OBSERVER = "layout_control_attention_observer"
"""An `AttentionObserverFn`. Diffusion transformers only."""

# Of wrappers, and of a model patcher's attachments and additional models.
REGIONAL_ATTENTION = "layout_control_regional_attention"
"""Layout Apply and BoxDiff share it, so the later node replaces the earlier."""
REGIONAL_LORA = "layout_control_regional_lora"
REGION_IMAGE = "layout_control_region_image"
BACKGROUND_FILL = "layout_control_background_fill"
LAYOUTDIFFUSE = "layout_control_layoutdiffuse"
BATCH_SEGMENTS = "layout_control_batch_segments"
UNET_ATTENTION = "layout_control_unet_attention"
GRADIENT_PASS = "layout_control_gradient_pass"
ATTENTION_CAPTURE = "layout_control_attention_capture"
ATTENTION_LOGGING = "layout_control_attention_logging"
DIAGNOSTICS = "layout_control_diagnostics"
