"""The size of an image, a latent or a grid of image tokens."""

from typing import NamedTuple


class Size(NamedTuple):
    """In the order of a tensor's last two dimensions. Pillow uses the opposite order."""

    height: int
    width: int
