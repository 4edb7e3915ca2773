"""A custom node package that lets ComfyUI load the toy models, and adds a detector node for their shapes.

Only the tests and `./run` install it. It is copied into `custom_nodes/`, so it imports nothing else from `tools`.
"""

import comfy.sd
import comfy.supported_models

from .flux import SmallFlux
from .shape_detector import SmallShapeFinder
from .unet import SmallModel, ToyCompatibleVAE

comfy.supported_models.models.append(SmallModel)
# First in the list, or ComfyUI would detect the checkpoint as Flux.1 schnell.
comfy.supported_models.models.insert(0, SmallFlux)
comfy.sd.VAE = ToyCompatibleVAE

NODE_CLASS_MAPPINGS: dict[str, type] = {"SmallShapeFinder": SmallShapeFinder}
