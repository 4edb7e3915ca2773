"""The losses and updates of docs/boxdiff.md, computed one region at a time, without the pack's tensor code."""

import math
from contextlib import ExitStack
from functools import partial
from itertools import product

import comfy.samplers
import torch
import torch.nn.functional as F
from helpers.sampling import call_inside_sampler
from layout_control.patches.comfyui import keys

COARSE_BLOCKS = ("input_blocks.7.", "input_blocks.8.", "output_blocks.3.", "output_blocks.4.", "output_blocks.5.")
FINE_BLOCKS = ("input_blocks.4.", "input_blocks.5.")
HEAD_COUNT = 8
LOSS_SCALE = 1024
"""Prevents underflow in fp16."""


def box_to_mask(box, side):
    """Return a boolean (side, side) mask. An interval that rounds to zero length gets the index of its center."""

    def quantize_interval(start, end):
        start_index, stop_index = round(start * side), round(end * side)
        return slice(start_index, stop_index) if start_index < stop_index else int((start + end) / 2 * side)

    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[quantize_interval(box.y0, box.y1), quantize_interval(box.x0, box.x1)] = True
    return mask


def smooth_map(values):
    side = len(values)
    padded = F.pad(values[None], (1, 1, 1, 1), "reflect")[0]
    weights = [math.exp(-abs(offset)) / (1 + 2 / math.e) for offset in (-1, 0, 1)]
    return sum(weights[y] * weights[x] * padded[y : y + side, x : x + side] for y, x in product(range(3), repeat=2))


def compute_top_quintile_mean(values):
    return values.sort(descending=True).values[: max(1, len(values) // 5)].mean()


def compute_corner_term(values, inside):
    """Return the term for the x axis. Transpose both arguments for the y axis."""
    columns = inside.any(0).nonzero().flatten().tolist()
    corner_columns = [x for x in range(len(values)) if min(abs(x - columns[0]), abs(x - columns[-1] - 1)) <= 1]
    return sum((values[:, x].max() - float(x in columns)).abs() for x in corner_columns) / len(values)


def compute_ratio_term(inside_sum, outside_sum):
    return (outside_sum / (inside_sum + outside_sum)) ** 2


def compute_extent_term(values, inside, outside):
    """As in R&B's code, the bounding box has the gradient of the normalized map."""
    normalized = (values - values.min()) / (values.max() - values.min())
    threshold = 0.4 * normalized[inside].mean() + 0.6 * normalized[outside].mean()
    rows, columns = ((normalized > threshold) & (inside | outside)).nonzero().T
    box = torch.zeros_like(inside)
    box[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = True
    iou = float((box & inside).sum() / (box | inside).sum())
    if iou >= 0.85:
        return 0

    def compute_box_area(area_mask, gradient_mask):
        return (box & area_mask).sum() + normalized[gradient_mask].sum() - normalized[gradient_mask].sum().detach()

    soft_mask = torch.sigmoid(20 * (normalized - threshold))
    inside_fraction = compute_box_area(inside, inside) / compute_box_area(box, inside | outside)
    return (1 - iou) * (1 - inside_fraction + 0.5 * soft_mask[outside].sum() / soft_mask[inside | outside].sum())


class ReferenceLosses:
    """`projections` has the outputs of one pass's `to_q` and `to_k` layers, by module name.

    `tokens` has one token index per region, and `side` is the side of the coarse map. `index` is a region's index.
    """

    def __init__(self, projections, layout, tokens, token_count, side):
        def select_prompt_tokens(probabilities, _):
            return probabilities[:, :token_count]

        self.projections = projections
        self.layout = layout
        self.tokens = tokens
        self.side = side
        self.coarse_maps = self._average_attention("attn2", COARSE_BLOCKS, side, select_prompt_tokens)
        self.fine_maps = self._average_attention("attn2", FINE_BLOCKS, 2 * side, select_prompt_tokens)
        softmax_tokens = [token for token in range(token_count) if token % 77 not in (0, 76)]
        sharpened_maps = (100 * self.coarse_maps[softmax_tokens]).softmax(0)
        self.sharpened_maps = dict(zip(softmax_tokens, sharpened_maps, strict=True))

    def _average_attention(self, layer_name, blocks, side, reduce_keys):
        """Return (columns, side, side), the mean over heads and layers, or None if `blocks` has no such layer.

        `reduce_keys` maps a layer's (positions, keys) probabilities and its side to (positions, columns).
        """
        layer_maps = []
        for name, q in self.projections.items():
            if name.startswith(blocks) and name.endswith(f"{layer_name}.to_q"):
                k = self.projections[name.replace("to_q", "to_k")]
                q_heads, k_heads = q[0].unflatten(1, (HEAD_COUNT, -1)), k[0].unflatten(1, (HEAD_COUNT, -1))
                logits = torch.einsum("nhd,thd->hnt", q_heads, k_heads) / math.sqrt(q.shape[-1] / HEAD_COUNT)
                layer_side = math.isqrt(q.shape[1])  # Deep Shrink makes it smaller than `side`.
                maps = reduce_keys(logits.softmax(-1).mean(0), layer_side).T.unflatten(1, (layer_side, -1))
                layer_maps.append(F.interpolate(maps[None], (side, side), mode="bilinear"))
        return torch.cat(layer_maps).mean(0) if layer_maps else None

    def _build_masks(self, index, side):
        """Return the region's mask, and the mask of the positions outside every region with the same token."""
        sibling_masks = [
            box_to_mask(region.shape, side)
            for region, token in zip(self.layout, self.tokens, strict=True)
            if token == self.tokens[index]
        ]
        return box_to_mask(self.layout[index].shape, side), ~torch.stack(sibling_masks).any(0)

    def _is_subject(self, index):
        box = self.layout[index].shape
        return box.width < 0.9 and box.width * box.height < 2 / 3

    def compute_inner_loss(self, index):
        inside, _ = self._build_masks(index, self.side)
        return 1 - compute_top_quintile_mean(smooth_map(self.sharpened_maps[self.tokens[index]])[inside])

    def compute_outer_and_corner_loss(self, index):
        values = smooth_map(self.sharpened_maps[self.tokens[index]])
        inside, outside = self._build_masks(index, self.side)
        without_siblings = values * (inside | outside)
        return (
            compute_top_quintile_mean(values[outside])
            + compute_corner_term(without_siblings, inside)
            + compute_corner_term(without_siblings.T, inside.T)
        )

    def compute_ratio_loss(self, index):
        token = self.tokens[index]

        def compute_map_loss(maps):
            inside, outside = self._build_masks(index, maps.shape[-1])
            return compute_ratio_term(maps[token][inside].sum(), maps[token][outside].sum() / self.tokens.count(token))

        coarse_loss = compute_map_loss(self.coarse_maps)
        is_small = box_to_mask(self.layout[index].shape, self.side).sum() < 9
        return (coarse_loss + compute_map_loss(self.fine_maps)) / 2 if is_small else coarse_loss

    def compute_extent_loss(self, index):
        return compute_extent_term(self.coarse_maps[self.tokens[index]], *self._build_masks(index, self.side))

    def compute_self_attention_loss(self, index):
        if not self._is_subject(index):
            return 0
        box = self.layout[index].shape

        def sum_region_keys(probabilities, side):
            return probabilities[:, box_to_mask(box, side).flatten()].sum(1, keepdim=True)

        subject_indices = filter(self._is_subject, range(len(self.layout)))
        background = ~torch.stack([box_to_mask(self.layout[other].shape, self.side) for other in subject_indices]).any(
            0
        )
        (attention,) = self._average_attention("attn1", COARSE_BLOCKS, self.side, sum_region_keys)
        return compute_ratio_term(attention[box_to_mask(box, self.side)].sum(), attention[background].sum())

    def compute_paper_loss(self):
        return sum(
            region.strength * (self.compute_inner_loss(index) + self.compute_outer_and_corner_loss(index))
            for index, region in enumerate(self.layout)
        )

    def compute_strict_loss(self):
        total = 0
        for index, region in enumerate(self.layout):
            position_loss = self.compute_ratio_loss(index) + self.compute_self_attention_loss(index)
            if position_loss >= 0.2:
                loss = position_loss + self.compute_outer_and_corner_loss(index) + self.compute_extent_loss(index)
                total = total + region.strength * loss
        return total


@torch.no_grad()
def compute_gradients(model, positive, x, sigma, layout, tokens, methods):
    """Return each method's gradient with respect to the UNet's input, by autograd through a full forward pass.

    `model` must have been created outside inference mode.
    """
    projections = {}
    latent_scale = (1 + sigma**2).sqrt()

    def record_projection(name, _module, _inputs, output):
        projections[name] = output.float()

    def differentiate_losses(guider, options):
        (cond,) = (cond for cond in guider.conds["positive"] if keys.LAYOUT in cond)
        unet_input = (x / latent_scale).requires_grad_()
        # Autograd saves copies, because ControlNet and FreeU modify saved tensors in place.
        save_copies = torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().clone(), lambda saved: saved
        )
        with torch.enable_grad(), save_copies:
            comfy.samplers.calc_cond_batch(guider.inner_model, [[cond]], unet_input * latent_scale, sigma, options)
            losses = ReferenceLosses(projections, layout, tokens, cond["cross_attn"].shape[1], side=x.shape[-1] // 4)
            loss_functions = {"paper": losses.compute_paper_loss, "strict": losses.compute_strict_loss}
            gradients = {}
            for method in methods:
                (gradient,) = torch.autograd.grad(LOSS_SCALE * loss_functions[method](), unet_input, retain_graph=True)
                gradients[method] = gradient / LOSS_SCALE
            return gradients

    with ExitStack() as hooks:
        for name, module in model.model.diffusion_model.named_modules():
            if name.endswith(("to_q", "to_k")):
                hooks.enter_context(module.register_forward_hook(partial(record_projection, name)))
        return call_inside_sampler.__wrapped__(model, positive, x, differentiate_losses)


def gradient_to_latent_update(gradient, sigma, timestep):
    """Return the update of the sampler's latent, which is the UNet's input times sqrt(1 + sigma**2)."""
    return -20 * math.sqrt(1 - 0.5 * (981 - timestep) / 980) * gradient * (1 + sigma**2).sqrt()


def clamp_latent_update(update, x):
    rms = x.square().mean().sqrt()
    return (update * min(1, 0.1 * x.norm() / update.norm())).clamp(-rms, rms)


def compute_latent_updates(model, positive, x, sigma, timestep, layout, tokens, methods=("paper", "strict")):
    """Return each method's update as on SD 1.5, where only that of `strict` is clamped."""
    updates = {}
    for method, gradient in compute_gradients(model, positive, x, sigma, layout, tokens, methods).items():
        update = gradient_to_latent_update(gradient, sigma, timestep)
        updates[method] = clamp_latent_update(update, x) if method == "strict" else update
    return updates
