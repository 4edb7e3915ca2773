"""Post-hooks that keep layouts through Conditioning Concat and Average, which discard their second input's extras.

Each hook takes the node's result, the node and its inputs, and modifies the result. Like the nodes, it uses only the
first entry of `conditioning_from`.
"""

from ..comfyui import keys
from .layout_conditioning import Conditioning, ConditioningEntry, LayoutConditioning, attach_layout_conditioning


def merge_concatenated_layouts(
    result: tuple[Conditioning], _node: object, conditioning_to: Conditioning, conditioning_from: Conditioning
) -> None:
    from_entry = conditioning_from[0]
    _, from_extras = from_entry
    for result_entry, to_entry in zip(result[0], conditioning_to, strict=True):
        to_embeddings, to_extras = to_entry
        if layout_conditioning := to_extras.get(keys.LAYOUT) or from_extras.get(keys.LAYOUT):
            rows_per_token = layout_conditioning.rows_per_token
            to_layout = _get_or_create_layout(to_entry, rows_per_token)
            from_layout = _get_or_create_layout(from_entry, rows_per_token)
            merged = to_layout.merge_regions(from_layout, token_offset=to_embeddings.shape[1] // rows_per_token)
            result_entry[1] = attach_layout_conditioning(result_entry[1], merged)


def merge_averaged_layouts(
    result: tuple[Conditioning],
    _node: object,
    conditioning_to: Conditioning,
    conditioning_from: Conditioning,
    conditioning_to_strength: float,
) -> None:
    """An input with a weight of 0 contributes no regions."""
    _, from_extras = conditioning_from[0]
    for result_entry, (_, to_extras) in zip(result[0], conditioning_to, strict=True):
        if keys.LAYOUT not in to_extras and keys.LAYOUT not in from_extras:
            continue
        to_layout = to_extras.get(keys.LAYOUT, LayoutConditioning())
        from_layout = from_extras.get(keys.LAYOUT, LayoutConditioning())
        if conditioning_to_strength == 0:
            merged = from_layout
        elif conditioning_to_strength == 1:
            merged = to_layout
        else:
            merged = to_layout.merge_regions(from_layout)
        result_entry[1] = attach_layout_conditioning(result_entry[1], merged)


def _get_or_create_layout(entry: ConditioningEntry, rows_per_token: int) -> LayoutConditioning:
    """Return the entry's layout, or an empty one that treats every token as a word, since the padding is unknown."""
    embeddings, extras = entry
    return extras.get(keys.LAYOUT) or LayoutConditioning((), tuple(range(embeddings.shape[1] // rows_per_token)))
