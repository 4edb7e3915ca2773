"""Naive UNet attention masks and LayoutDiffuse blocks, for complete runs with other nodes. Boxes must not touch."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from helpers import third_party_patches
from layout_control.layout.regions import Box

from reference.boxdiff import box_to_mask

ADAPTER_BLOCKS = (
    *(f"input_blocks.{index}" for index in (4, 5, 7, 8)),
    *(f"output_blocks.{index}" for index in range(3, 9)),
)


def get_visible_boxes(layout, latent_size, options):
    """Return (region, box) pairs, with each box relative to this forward pass's input.

    An input smaller than `latent_size` is taken to be the top left corner, as `add_area_prompt` sets it.
    """
    scale = latent_size / options["original_shape"][-1]
    scaled_corners = ((region, [min(scale * edge, 1) for edge in region.shape.corners]) for region in layout)
    return [(region, Box(*corners)) for region, corners in scaled_corners if max(corners[:2]) < 1]


@contextmanager
def apply_reference_masks(model, layout_context, layout, token_indices, latent_size, get_logit_boost, min_sigma=0):
    """Yield a clone of `model` with the masks of `fast`, at sigmas of at least `min_sigma`.

    Cross-attention is masked for the samples whose context starts with `layout_context`. `get_logit_boost` maps a sigma
    to the boost, as a multiple of the maximum logit.
    """
    pending_calls = []

    def record_layer(is_cross_attention, hidden_states, context, value, options):
        pending_calls[:] = [(is_cross_attention, context, options)]
        return hidden_states, context, value

    def compute_masked_attention(backend, q, k, v, heads, *args, **kwargs):
        # Only a layer's first attention call is masked. IPAdapter makes a second.
        if not pending_calls:
            return backend(q, k, v, heads, *args, **kwargs)
        is_cross_attention, context, options = pending_calls.pop()
        sigma = float(options["sigmas"][0])
        batch_size, _, map_size, _ = options["activations_shape"]
        if sigma < min_sigma or q.shape[:2] != (batch_size, map_size**2):
            return backend(q, k, v, heads, *args, **kwargs)
        q, k, v = (tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
        logits = q @ k.mT / math.sqrt(q.shape[-1])
        masks = [box_to_mask(box, map_size).flatten() for _, box in get_visible_boxes(layout, latent_size, options)]
        if is_cross_attention:
            token_count = layout_context.shape[1]
            for batch_index in range(batch_size):
                if not torch.equal(context[batch_index, :token_count], layout_context[0]):
                    continue
                boost = get_logit_boost(sigma) * float(logits[batch_index, ..., :token_count].max())
                for mask, token_index in zip(masks, token_indices, strict=True):
                    logits[batch_index, ..., token_index] += torch.where(mask, boost, -math.inf)
        elif len(masks) == 2:
            first, second = masks
            is_between_regions = (first & ~second)[:, None] & (second & ~first)
            logits.masked_fill_(is_between_regions | is_between_regions.T, -math.inf)
        return (logits.softmax(-1) @ v).transpose(1, 2).flatten(2)

    model = model.clone()
    model.set_model_attn1_patch(partial(record_layer, False))
    model.set_model_attn2_patch(partial(record_layer, True))
    override_options = {"optimized_attention_override": compute_masked_attention}
    model.model_options["transformer_options"] |= override_options
    # The imitation of IPAdapter, like the real one, passes no `transformer_options` to the backend.
    ip_adapter_attention = partial(third_party_patches.optimized_attention, transformer_options=override_options)
    with patch.object(third_party_patches, "optimized_attention", ip_adapter_attention):
        yield model


def compute_layout_residual(weights, class_embeddings, x, instances):
    """Return what the authors' block adds to one sample `x` of shape (channels, size, size).

    `instances` holds (class_id, box) pairs.
    """
    channel_count, _, map_size = x.shape
    normalized = F.group_norm(x[None], 32, weights["norm.weight"], weights["norm.bias"])[0].flatten(1).T
    qkv = F.linear(normalized, weights["qkv.weight"], weights["qkv.bias"])

    def compute_instance_attention(positions, class_id):
        class_token = weights["attention.to_prompt_token.weight"] @ class_embeddings[class_id]
        q, k, v = (qkv[positions] + class_token).chunk(3, -1)
        return (q @ k.T / math.sqrt(channel_count)).softmax(-1) @ v

    def interval_to_slice(start, length):
        first_index = math.floor(start * map_size)
        return slice(first_index, first_index + math.ceil(round(length * map_size, 4)))

    output = compute_instance_attention(slice(None), -1)
    position_grid = torch.arange(map_size**2).view(map_size, map_size)
    for class_id, box in instances:
        positions = position_grid[interval_to_slice(box.y0, box.height), interval_to_slice(box.x0, box.width)].flatten()
        output[positions] = compute_instance_attention(positions, class_id)
    return F.linear(output, weights["proj_out.weight"], weights["proj_out.bias"]).T.view(x.shape)


@contextmanager
def apply_reference_adapter(model, weights, layout, latent_size, strength, negative_context):
    """Yield `model` with a layout block after each of `ADAPTER_BLOCKS`. A region's phrase is its class id."""
    class_embeddings = weights["cls_embedder.class_embedder.weight"]

    def add_layout_residual(block_weights, _module, inputs, output):
        _, contexts, options = inputs
        instances = [(int(region.phrase), box) for region, box in get_visible_boxes(layout, latent_size, options)]
        residuals = []
        for sample, context in zip(output, contexts, strict=True):
            # SAG runs the negative prompt alone, so the batch index does not identify it.
            sample_instances = [] if torch.equal(context[:77], negative_context[0]) else instances
            residuals.append(compute_layout_residual(block_weights, class_embeddings, sample, sample_instances))
        return output + strength * torch.stack(residuals)

    with ExitStack() as hooks:
        for block in ADAPTER_BLOCKS:
            transformer = model.model.diffusion_model.get_submodule(f"{block}.1")
            block_weights = {key.removeprefix(f"{block}.2."): weight for key, weight in weights.items()}
            hooks.enter_context(transformer.register_forward_hook(partial(add_layout_residual, block_weights)))
        yield model
