"""A DiT's attention maps from full softmax matrices, differentiated by plain autograd through the whole model."""

from contextlib import ExitStack
from unittest.mock import patch

import comfy.model_management
import comfy.samplers
import comfy_kitchen
import torch
import torch.nn.functional as F
from helpers.dit import BOXES, GRID, SIGMA
from helpers.sampling import call_inside_sampler

from reference.dit_attention import (
    BLOCK_LIST_NAMES,
    CROSS_ATTENTION_FAMILIES,
    GLOBAL_TEXT,
    align_prompt_positions,
    build_causal_text_mask,
    label_image_tokens,
    label_joint_sequence,
    splice_references,
)


def rotate_normalized_halves(q, k, rotations, q_scale, k_scale, epsilon):
    """Anima's fused kernel, which has no backward pass. It rotates channel i with channel i + head_dim / 2."""

    def rotate_tokens(tokens, scale):
        pairs = torch.stack(F.rms_norm(tokens, tokens.shape[-1:], scale, epsilon).chunk(2, -1), -1)
        return torch.cat((rotations * pairs[..., None, :]).sum(-1).unbind(-1), -1)

    return rotate_tokens(q, q_scale), rotate_tokens(k, k_scale)


def list_text_indices(labels):
    return [index for index, label in enumerate(labels) if label == GLOBAL_TEXT or isinstance(label, int)]


def compute_dense_gradient(family, model, positive, x, contexts, object_token_mask, block_numbers, compute_loss):
    """Return the gradient of `compute_loss(phrase_maps)` with respect to `x`.

    `model` has no Layout Apply, and its weights are not inference tensors. `contexts` has the global prompt
    and one prompt for each of `BOXES`. `object_token_mask` is (regions, tokens) over all of them.
    """
    image_labels = label_image_tokens(BOXES)
    text_labels = [number or GLOBAL_TEXT for number, context in enumerate(contexts) for _ in range(context.shape[1])]
    references, model_inputs = positive[0][1].get("reference_latents", ()), {}
    if family == "Qwen-Image 2.1":
        model_inputs["image_slots"] = [contexts[0].shape[1]] * len(references)
        text_labels = splice_references(text_labels, references, model_inputs["image_slots"])
    network = model.model.diffusion_model
    blocks = [block for name in BLOCK_LIST_NAMES for block in getattr(network, name, None) or ()]
    calls_by_block, running_block = {}, []

    def compute_dense_attention(_, q, k, v, heads, mask=None, skip_reshape=False, **__):
        if not skip_reshape:
            q, k, v = (tensor.flatten(2).unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
        logits = q @ k.mT / q.shape[-1] ** 0.5
        if mask is not None:
            logits = logits + build_causal_text_mask(text_labels, *mask.shape).float().log()
        probabilities = logits.softmax(-1)
        if running_block:
            calls_by_block.setdefault(running_block[0], []).append(probabilities.mean(1))
        return (probabilities @ v).transpose(1, 2).flatten(2)

    def select_text_attention(calls):
        """Return the image tokens' attention to the text."""
        if family in CROSS_ATTENTION_FAMILIES:
            return calls[1][:, -len(image_labels) :]
        if family == "Qwen-Image 2.1":
            return calls[-1][..., list_text_indices(text_labels)]
        labels = label_joint_sequence(family, text_labels, image_labels, calls[0].shape[-1], len(references))
        image = [index for index, label in enumerate(labels) if isinstance(label, frozenset)]
        return calls[0][:, image][..., list_text_indices(labels)]

    def concatenate_prompts(_, args, kwargs):
        """As Layout Apply does, this leaves a ControlNet the global prompt."""
        context = torch.cat(contexts, 1).expand(len(x), -1, -1).clone()
        options = {**kwargs["transformer_options"], "optimized_attention_override": compute_dense_attention}
        return args, {**kwargs, **model_inputs, "context": context, "transformer_options": options}

    def restart_text_positions(inputs):
        return inputs | {"txt_ids": torch.cat([inputs["txt_ids"][:, : part.shape[1]] for part in contexts], 1)}

    def compute_gradient(guider, model_options):
        with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
            stack.enter_context(patch.object(comfy.model_management, "in_training", True))
            stack.enter_context(patch.object(comfy_kitchen, "rms_rope_split_half", rotate_normalized_halves))
            stack.enter_context(network.register_forward_pre_hook(concatenate_prompts, with_kwargs=True))
            stack.enter_context(align_prompt_positions(family, network, text_labels))
            for number, block in enumerate(blocks):
                stack.enter_context(block.register_forward_pre_hook(lambda *_, n=number: running_block.append(n)))
                stack.enter_context(block.register_forward_hook(lambda *_: running_block.clear()))
            latent = x.clone().requires_grad_()
            # Saving copies makes autograd independent of in-place operators.
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
                conds = [guider.conds["positive"]]
                comfy.samplers.calc_cond_batch(guider.inner_model, conds, latent, SIGMA[: len(x)], model_options)
            attention = torch.stack([select_text_attention(calls_by_block[number]) for number in block_numbers]).mean(0)
            loss = compute_loss((attention @ object_token_mask.clone().T).mT.unflatten(2, GRID))
            return torch.autograd.grad(loss, latent)[0]

    if family == "Qwen-Image":
        model = model.clone()
        model.set_model_post_input_patch(restart_text_positions)
    return call_inside_sampler(model, positive, x, compute_gradient, positive)
