"""Pairs the items of the inputs of a node with `is_input_list`."""

from collections.abc import Sequence

from torch import Tensor

from ..layout.errors import LayoutError


def assign_layout_indices(layout_count: int, batches: list[Tensor], parameter: str) -> list[int]:
    """Return each image's layout index. A layout has one batch if the counts match, else an equal run of images."""
    if layout_count == len(batches):
        return [index for index, batch in enumerate(batches) for _ in batch]
    image_count = sum(map(len, batches))
    if image_count % layout_count:
        raise LayoutError(
            "image_count_not_divisible",
            "`{parameter}` has {image_count} images, which is not a multiple of the {layout_count} layouts in "
            "`layout`. Provide the same number of images for each layout.",
            parameter=parameter,
            image_count=image_count,
            layout_count=layout_count,
        )
    return [index * layout_count // image_count for index in range(image_count)]


def get_list_item[Item](values: Sequence[Item], index: int) -> Item:
    """Return `values[index]`, repeating the last value as ComfyUI does for a shorter list input."""
    return values[min(index, len(values) - 1)]
