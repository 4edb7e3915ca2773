"""The detector for the images of real checkpoints: DETR, trained on COCO's 80 classes."""

import numpy as np
import transformers
from layout_control.layout.errors import error_context
from layout_control.layout.prompt.class_matching import ClassMatcher
from numpy.typing import NDArray
from PIL import Image

from ...toy_models.detection import Detection, DetectionResult

MODEL_ID = "facebook/detr-resnet-50"
MIN_CONFIDENCE = 0.7


class Detr:
    def __init__(self) -> None:
        self._pipeline = transformers.pipeline("object-detection", MODEL_ID, device="cpu")
        labels = self._pipeline.model.config.id2label or {}
        self._class_matcher = ClassMatcher([label for label in labels.values() if label != "N/A"])

    def get_class_name(self, phrase: str) -> str:
        """Return the COCO class that `phrase` refers to. Raise a `LayoutError` if there is none."""
        with error_context(f"The detector cannot score {phrase!r}"):
            return self._class_matcher.names[self._class_matcher.find_class_id(phrase)]

    def __call__(self, pixels: NDArray[np.uint8]) -> DetectionResult:
        """Detect objects in a (height, width, 3) image. DETR reports neither malformed objects nor artifacts."""
        detections = []
        for prediction in self._pipeline(Image.fromarray(pixels), threshold=MIN_CONFIDENCE):
            box = prediction["box"]
            corners = (box["xmin"], box["ymin"], box["xmax"], box["ymax"])
            detections.append(Detection(prediction["label"], corners, prediction["score"]))
        return DetectionResult(detections, malformed_count=0, has_artifacts=False)
