"""Attaches cutouts to the regions of a conditioning."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from comfy.sd import VAE
from scipy import ndimage

from ...layout.geometry.cutouts import Cutout
from ...layout.geometry.region_masks import REFERENCE_SIDE
from ...layout.geometry.size import Size
from ...layout.messages import Message
from ...layout.regions import Mask, Region
from ..comfyui.notifications import notify_user
from .layout_conditioning import Conditioning, RegionConditioning, RegionImage, map_conditioning_regions

EROSION_FRACTION = 0.25
"""Of the silhouette's inner radius. A model draws an object somewhat larger than the area that has its text."""


def attach_region_images(
    conditioning: Conditioning, cutouts: Mapping[Region, Cutout], vae: VAE, canvas: Size, end_percent: float
) -> Conditioning:
    """Return a copy of `conditioning` in which each region in `cutouts` has its cutout."""
    images = {}
    for region, cutout in cutouts.items():
        bitmap = np.asarray(cutout.render(Size(REFERENCE_SIDE, REFERENCE_SIDE)).getchannel("A")) > 127
        edge_distances = ndimage.distance_transform_cdt(np.pad(bitmap, 1), "taxicab")[1:-1, 1:-1]
        silhouette = (
            Mask.from_bitmap(edge_distances > EROSION_FRACTION * edge_distances.max()) if bitmap.any() else region.shape
        )
        images[region] = RegionImage(cutout, silhouette, vae, canvas, end_percent)
    replaced_phrases = set()

    def set_image(entry: RegionConditioning) -> RegionConditioning:
        if entry.image and entry.region in images:
            replaced_phrases.add(entry.region.phrase)
        return replace(entry, image=images.get(entry.region, entry.image))

    conditioning = map_conditioning_regions(conditioning, set_image)
    for phrase in sorted(replaced_phrases):
        notify_user(
            Message(
                "region_image_replaced",
                "`image` replaced the image that an upstream Region Image gave {phrase!r}. Remove one of the two "
                "nodes, or give the regions different phrases.",
                phrase=phrase,
            )
        )
    return conditioning
