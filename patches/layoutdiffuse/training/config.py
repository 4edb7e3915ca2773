"""The hyperparameters of a training run."""

from dataclasses import dataclass

from ..instance_masks import BOX_MODE
from .dataset import CLASS_NAME_TEXT

TASK_PROMPTS_OFF = "off"
TASK_PROMPTS_ON = "on"
TASK_PROMPTS_WITH_IMAGE_TOKENS = "on, with image tokens"
TASK_PROMPTS = (TASK_PROMPTS_OFF, TASK_PROMPTS_ON, TASK_PROMPTS_WITH_IMAGE_TOKENS)
WARMUP_STEPS = 20


@dataclass(frozen=True)
class TrainingConfig:
    """The field names are the training node's input names and the options of `./run train`."""

    mode: str = BOX_MODE
    text: str = CLASS_NAME_TEXT
    task_prompts: str = TASK_PROMPTS_OFF
    resolution: int = 512
    steps: int = 2000
    batch_size: int = 4
    learning_rate: float = 1e-4
    save_every: int = 100
    seed: int = 0

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate for the zero-based `step`, with linear warmup and linear decay.

        The decay over the last 20% of the steps keeps one noisy update from dominating the final weights.
        """
        return self.learning_rate * min(1, (step + 1) / WARMUP_STEPS, 5 * (1 - step / self.steps))
