"""A diffusion transformer's attention maps. Each block is reduced to its maps as it runs, so q and k are not kept."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...layout.errors import LayoutError
from ...layout.geometry.size import Size
from ...layout.messages import Message
from ..comfyui import keys
from ..comfyui.attention_backend import attend_and_sum, sum_attention
from ..comfyui.autograd import StopForward
from ..comfyui.forward_context import BatchSegment, SegmentPrompt
from ..comfyui.instance_cache import cache_device_tensors, pause_memory_compiler
from ..comfyui.memory import CondGroups
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options
from ..models.base import AttentionCallInfo, AttentionType
from ..models.dit import memory_estimation
from ..models.dit.backbone import BlockId, DiTBackbone, count_frames
from ..models.dit.gradient_checkpointing import make_blocks_differentiable
from .loss_targets import LossTargets
from .losses import normalize_maps, smooth_maps


class DiTLayerSelection:
    """Only image-to-text attention is read, so this is also its own `coarse` and `extended` layers."""

    is_paper_architecture = False

    def __init__(self, backbone: DiTBackbone, block_numbers: range) -> None:
        """`block_numbers` are in execution order, and count through every type of block."""
        self._backbone, self._block_numbers = backbone, block_numbers

    @property
    def coarse(self) -> Self:
        return self

    @property
    def extended(self) -> Self:
        return self

    def create_store(self) -> "DiTAttentionStore":
        return DiTAttentionStore(self._backbone, self._block_numbers, self._build_indicators)

    @cache_device_tensors
    def _build_indicators(
        self, prompt: SegmentPrompt, text_offset: int, key_count: int, device: torch.device
    ) -> Tensor:
        """Return (regions, keys): 1 on the tokens that name each region's object."""
        mask = prompt.object_token_mask
        return F.pad(mask, (text_offset, key_count - text_offset - mask.shape[1])).to(device)

    def get_map_size(self, latent_shape: Sequence[int]) -> Size:
        return self._backbone.get_token_grid(latent_shape)

    def _estimate_bytes(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> memory_estimation.GradientBytes:
        """Every run with a gradient calls this before it loads the model."""
        if self._backbone.family.supports_video and (frame_count := count_frames(latent_shape)) > 1:
            raise LayoutError(
                "video_gradient_unsupported",
                "BoxDiff's gradient needs a still image, but the latent has {frame_count} frames. Set `method` to "
                "`fast`, or use Layout Apply.",
                frame_count=frame_count,
            )
        return memory_estimation.estimate_gradient_bytes(
            self._backbone, self._block_numbers.stop, model, latent_shape, cond_groups
        )

    def needs_gradient_checkpointing(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> bool:
        return memory_estimation.needs_gradient_checkpointing(
            model, self._estimate_bytes(model, latent_shape, cond_groups)
        )

    def estimate_checkpointed_bytes(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> float:
        return self._estimate_bytes(model, latent_shape, cond_groups).checkpointed

    def find_memory_shortfall(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> Message | None:
        return memory_estimation.find_memory_shortfall(model, self._estimate_bytes(model, latent_shape, cond_groups))


class DiTAttentionStore:
    def __init__(self, backbone: DiTBackbone, block_numbers: range, build_indicators: Callable[..., Tensor]) -> None:
        """A store lasts for one pass, and the cache of `build_indicators` for the run."""
        self._backbone, self._block_numbers, self._build_indicators = backbone, block_numbers, build_indicators
        self._is_gradient_pass = False
        self._numbers_by_block: dict[BlockId, int] = {}
        self._maps: dict[tuple[int, int], Tensor] = {}
        """By the segment's first batch index and the block's number."""

    @property
    def is_empty(self) -> bool:
        return not self._maps

    def capture_attention(self, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
        return apply_model(call._replace(options={**call.options, keys.ATTENTION_OBSERVER: self._record_maps}))

    def enable_gradient(self, options: Options, use_checkpointing: bool) -> AbstractContextManager[None]:
        self._is_gradient_pass = True
        return make_blocks_differentiable(self._backbone, options, use_checkpointing)

    def _record_maps(
        self, block: BlockId, segment: BatchSegment, call_info: AttentionCallInfo, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor | None:
        """An `AttentionObserverFn`. Gradient checkpointing calls it again, and needs the same operators to run."""
        # Anima's and Wan's blocks, and some of SD 3.5's, make a further call on the image alone.
        if call_info.attention_type is AttentionType.SELF or not segment.prompt:
            return None
        number = self._numbers_by_block.setdefault(block, len(self._numbers_by_block))
        if number not in self._block_numbers:
            return None
        if self._is_gradient_pass and not q.requires_grad:
            raise LayoutError(
                "blocks_not_differentiable",
                "BoxDiff's gradient cannot reach block {block_number} of `model`, because another node replaces an "
                "earlier block with a cached output or a kernel that has no backward pass. Remove that node, or set "
                "`method` to `fast`.",
                block_number=number,
            )
        indicators = self._build_indicators(segment.prompt, call_info.text_offset, k.shape[2], k.device)
        image_start, image_shape = (
            call_info.image_offset - call_info.query_offset,
            (call_info.frame_count, *call_info.grid),
        )
        image_queries = slice(image_start, image_start + math.prod(image_shape))
        stops_pass = self._is_gradient_pass and number == self._block_numbers[-1]
        if self._is_gradient_pass and not stops_pass:
            # The pass is unmasked, so one call gives the block's output too.
            output, sums = attend_and_sum(q, k, v, indicators)
            output, sums = output.transpose(1, 2).flatten(2), sums[:, :, image_queries]
        else:
            output, sums = None, sum_attention(q[:, :, image_queries], k, indicators)
        with pause_memory_compiler():
            maps = sums.float().unflatten(2, image_shape).mean((1, 2)).movedim(-1, 1)
        self._maps.setdefault((segment.batch_slice.start, number), maps)
        if stops_pass:
            raise StopForward
        return output

    def compute_phrase_maps(self, targets: LossTargets, batch_slice: slice = slice(None)) -> Tensor:
        block_maps = [maps for (start, _), maps in self._maps.items() if start == (batch_slice.start or 0)]
        if not block_maps:
            raise LayoutError(
                "attention_blocks_skipped",
                "BoxDiff needs the attention of the first blocks of `model`, but another node or loader skips or "
                "replaces it, as Nunchaku does. Remove that node.",
            )
        return torch.stack(block_maps).mean(0)

    def compute_constraint_maps(self, targets: LossTargets) -> Tensor:
        return smooth_maps(normalize_maps(self.compute_phrase_maps(targets)))

    def compute_fine_phrase_maps(self, targets: LossTargets) -> None:
        return None

    def compute_self_attention_maps(self, targets: LossTargets) -> None:
        return None
