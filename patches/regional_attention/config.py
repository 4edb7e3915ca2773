"""The settings of regional attention, and their values at one noise level."""

from dataclasses import dataclass
from typing import NamedTuple

from ..models.base import AttentionMaskPolicy
from .regional_prompt import RegionalPromptData


@dataclass(frozen=True)
class RegionalAttentionConfig:
    strength: float = 1.0
    end_percent: float = 1.0
    """A fraction of the noise range, like the next."""
    isolation_end_percent: float = 0.0
    """Until then, regions do not attend to the background. This is the node's `keep_apart`. 0 selects the family's."""
    isolate_background: bool = False
    placement: float = 1.0
    """Scales the logit boost and, up to 1, the duration of the family's isolation. At 0, a transformer has only
    its family's policy."""
    mask_phrases: bool = True
    """If false, only the regional prompts are masked."""
    boost_min_timestep: float = 500
    """The masks themselves continue below it, as in Bounded Attention: features leak between subjects late, too."""


class StepState(NamedTuple):
    config: RegionalAttentionConfig
    positive_prompts: tuple[RegionalPromptData, ...]
    """Those whose timestep range includes this step."""
    logit_boost: float
    """The processor's boost at this step's sigma, scaled by `config.placement`."""
    isolation_policy: AttentionMaskPolicy | None
    """None once the regions are no longer isolated."""
