"""BoxDiff's options and its schedules. Timesteps run from 999 down to 0."""

import math
from dataclasses import dataclass

DEFAULT_STEP_SIZE = 20.0


@dataclass(frozen=True)
class Constraints:
    """Switches for the parts of BoxDiff's loss that the paper's ablations remove."""

    outer: bool = True
    corner: bool = True
    top_k: bool = True
    corner_sampling: bool = True


@dataclass(frozen=True)
class BoxDiffConfig:
    method: str = "paper"
    step_size: float = DEFAULT_STEP_SIZE
    guide_until: float = 0.5
    refine: bool = False
    refinement_thresholds: tuple[tuple[int, float], ...] = ((981, 0.05), (781, 0.5), (581, 0.8))
    """Pairs of a timestep and the attention that refinement must reach there inside every region."""
    constraints: Constraints = Constraints()

    @property
    def min_timestep(self) -> float:
        """The exclusive lower bound of the guided timesteps."""
        return round(1000 * (1 - self.guide_until), 6)

    def is_guided(self, timestep: int) -> bool:
        return timestep > self.min_timestep

    def compute_step_size(self, timestep: int) -> float:
        """Return `step_size * sqrt(scale)`, where `scale` falls linearly from 1 at timestep 981 to 0.5 at 1."""
        return self.step_size * math.sqrt(min(1, 1 - 0.5 * (981 - timestep) / 980))

    def get_refinement_threshold(self, timestep: int, next_timestep: int, is_first_step: bool) -> float | None:
        """Return the highest threshold whose timestep is in (`next_timestep`, `timestep`], or None.

        The first step of a run also takes the thresholds of all earlier timesteps. Comparing with the next timestep,
        not the previous one, makes a split run refine at the same steps as a single run.
        """
        if not self.refine:
            return None
        thresholds = [
            threshold
            for threshold_timestep, threshold in self.refinement_thresholds
            if next_timestep < threshold_timestep and (is_first_step or threshold_timestep <= timestep)
        ]
        return max(thresholds, default=None)
