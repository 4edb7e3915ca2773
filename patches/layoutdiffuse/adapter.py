"""An adapter: a state dict with the keys of the original implementation, and the metadata needed to run it."""

import re
from dataclasses import dataclass
from functools import cached_property

import comfy.model_management
import comfy.model_sampling
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...layout.errors import LayoutError
from ..models.unet.introspection import SpatialTransformerInfo, get_context_dim
from .instance_masks import AdapterConfig
from .modules import LayoutBlock, Operations, TaskPrompt

type Weights = dict[str, Tensor]

CLASS_EMBEDDER_KEY = "cls_embedder.class_embedder"
CLASS_EMBEDDING_KEY = f"{CLASS_EMBEDDER_KEY}.weight"
BLOCK_KEY_PATTERN = re.compile(
    r"(in|out)put_blocks\.\d+\.2\.(norm|qkv|proj_out|attention\.to_prompt_token)\.(weight|bias)"
)
PROMPT_KEY_PATTERN = re.compile(r".+\.attn2\.(prompt|(prompt|image)_to_context_dim\.weight)")
PROJECTION_KEY_PATTERN = re.compile(r"((in|out)put_blocks\.\d+|middle_block)\.1\.proj_(in|out)\.weight")
FAMILY_BY_CONTEXT_DIM = {768: "SD 1.x", 1024: "SD 2.x", 2048: "SDXL"}
EMBEDDING_DIM = 128
TASK_PROMPT_TOKEN_COUNT = 64
BLOCK_DOWNSAMPLE_LEVELS = (1, 2)
"""A layout block follows each spatial transformer at 1/2 and 1/4 of the latent resolution."""


def get_block_key(transformer: SpatialTransformerInfo) -> str:
    """Return the state-dict prefix of the layout block that follows `transformer`."""
    return f"{transformer.key}.2"


def get_prompt_key(transformer: SpatialTransformerInfo, block_index: int) -> str:
    """Return the state-dict prefix of the task prompt in one block of `transformer`."""
    return f"{transformer.key}.1.transformer_blocks.{block_index}.attn2"


class LayoutDiffuseModel(nn.Module):
    """The adapter's layers, inferred from the keys and shapes of `weights`. The tensors are not copied."""

    def __init__(self, weights: Weights, operations: Operations) -> None:
        super().__init__()
        self.blocks: dict[str, LayoutBlock] = {}
        self.prompts: dict[str, TaskPrompt] = {}
        embedding_count, embedding_dim = weights[CLASS_EMBEDDING_KEY].shape
        with torch.device("meta"):
            self._add_nested_module(CLASS_EMBEDDER_KEY, nn.Embedding(embedding_count, embedding_dim))
            for key, weight in weights.items():
                if key.endswith(".qkv.weight"):
                    prefix = key.removesuffix(".qkv.weight")
                    self.blocks[prefix] = LayoutBlock(weight.shape[1], embedding_dim, operations)
                    self._add_nested_module(prefix, self.blocks[prefix])
                elif key.endswith(".prompt"):
                    prefix = key.removesuffix(".prompt")
                    image_projection = weights.get(f"{prefix}.image_to_context_dim.weight")
                    self.prompts[prefix] = TaskPrompt(
                        token_count=weight.shape[1],
                        embedding_dim=weight.shape[2],
                        context_dim=len(weights[f"{prefix}.prompt_to_context_dim.weight"]),
                        image_channels=None if image_projection is None else image_projection.shape[1],
                        operations=operations,
                    )
                    self._add_nested_module(prefix, self.prompts[prefix])
        self.load_state_dict(weights, assign=True)

    def _add_nested_module(self, key: str, module: nn.Module) -> None:
        """Register `module` under the dotted `key`, and create any parent module that is missing."""
        *parent_names, name = key.split(".")
        parent: nn.Module = self
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, nn.Module())
            parent = parent.get_submodule(parent_name)
        parent.add_module(name, module)

    @property
    def class_embeddings(self) -> Tensor:
        """(classes + 1, embedding_dim). The last row is the null class."""
        return self.get_parameter(CLASS_EMBEDDING_KEY)


def _create_model_patcher(weights: Weights) -> ModelPatcher:
    dtype = comfy.model_management.unet_dtype(supported_dtypes=[torch.float16, torch.bfloat16, torch.float32])
    if dtype.itemsize == 1:
        dtype = torch.float16
    network = LayoutDiffuseModel({key: weight.to(dtype) for key, weight in weights.items()}, comfy.ops.manual_cast)
    patcher = ModelPatcher(
        network.requires_grad_(False),
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )
    # ComfyUI calls this to create a copy for another GPU.
    patcher.cached_patcher_init = _create_model_patcher, (weights,)
    return patcher


@dataclass(frozen=True, eq=False)
class Adapter:
    weights: Weights
    class_names: tuple[str, ...]
    """Indexed by class id. An empty name marks an embedding that was never trained."""
    config: AdapterConfig
    context_dim: int | None
    """The text embedding dimension of the model that the adapter was trained on, or None if it is unknown."""

    @property
    def projections(self) -> Weights:
        """The SD 2.1 adapter's `proj_in` and `proj_out` weights, which replace the model's. Otherwise empty."""
        return {key: weight for key, weight in self.weights.items() if PROJECTION_KEY_PATTERN.fullmatch(key)}

    @cached_property
    def patcher(self) -> ModelPatcher:
        """The patcher through which ComfyUI loads, casts and offloads the adapter's layers."""
        projections = self.projections
        return _create_model_patcher({key: weight for key, weight in self.weights.items() if key not in projections})

    def validate_compatibility(self, model: ModelPatcher, transformers: list[SpatialTransformerInfo]) -> None:
        """Raise a `LayoutError` unless the adapter matches the model's family, prediction type and layers."""
        context_dim = get_context_dim(transformers)
        if self.context_dim is not None and self.context_dim != context_dim:
            raise LayoutError(
                "adapter_family_mismatch",
                "`adapter` was trained on {adapter_family} (text embedding dimension {adapter_dim}), but `model` is "
                "{model_family} (dimension {model_dim}). Load an adapter and a checkpoint of the same family.",
                adapter_family=FAMILY_BY_CONTEXT_DIM.get(self.context_dim, "a custom UNet"),
                adapter_dim=self.context_dim,
                model_family=FAMILY_BY_CONTEXT_DIM.get(context_dim, "a custom UNet"),
                model_dim=context_dim,
            )
        if self.projections and isinstance(model.get_model_object("model_sampling"), comfy.model_sampling.V_PREDICTION):
            raise LayoutError(
                "adapter_prediction_type_mismatch",
                "`adapter` was trained on SD 2.1-base (512 px, epsilon prediction), but `model` uses v-prediction, as "
                "the 768 px checkpoint does. Load v2-1_512-ema-pruned or a fine-tune of it.",
            )
        if mismatched_keys := self._list_mismatched_layers(transformers):
            raise LayoutError(
                "adapter_layer_mismatch",
                "`adapter` has a layer {layer_key} that is missing from `model` or has a different channel count "
                "there. Load a checkpoint with the UNet architecture that the adapter was trained on.",
                layer_key=mismatched_keys[0],
            )

    def _list_mismatched_layers(self, transformers: list[SpatialTransformerInfo]) -> list[str]:
        network = self.patcher.model
        channels = {get_block_key(transformer): transformer.module.in_channels for transformer in transformers}
        prompt_keys = {
            get_prompt_key(transformer, block_index)
            for transformer in transformers
            for block_index in range(len(transformer.module.transformer_blocks))
        }
        mismatched_blocks = [
            key for key, block in network.blocks.items() if channels.get(key) != block.norm.num_channels
        ]
        return mismatched_blocks + [key for key in network.prompts if key not in prompt_keys]


def initialize_weights(
    transformers: list[SpatialTransformerInfo], class_count: int, task_prompts: bool, image_tokens: bool
) -> Weights:
    """Return random initial weights, drawn from torch's global generator.

    Each block's output projection is zero, so without task prompts the adapter does not change the model's output.
    """
    modules: dict[str, nn.Module] = {CLASS_EMBEDDER_KEY: nn.Embedding(class_count + 1, EMBEDDING_DIM)}
    for transformer in transformers:
        channels = transformer.module.in_channels
        if transformer.downsample_level in BLOCK_DOWNSAMPLE_LEVELS and transformer.block[0] != "middle":
            block = LayoutBlock(channels, EMBEDDING_DIM, nn)
            for weight in block.proj_out.parameters():
                nn.init.zeros_(weight)
            modules[get_block_key(transformer)] = block
        if not task_prompts:
            continue
        for block_index in range(len(transformer.module.transformer_blocks)):
            task_prompt = TaskPrompt(
                token_count=TASK_PROMPT_TOKEN_COUNT,
                embedding_dim=EMBEDDING_DIM,
                context_dim=get_context_dim(transformers),
                image_channels=channels if image_tokens else None,
                operations=nn,
            )
            nn.init.normal_(task_prompt.prompt)
            modules[get_prompt_key(transformer, block_index)] = task_prompt
    return {
        f"{prefix}.{key}": weight for prefix, module in modules.items() for key, weight in module.state_dict().items()
    }
