"""Pairs the layout sets for a model with the detector that scores them, and runs the trials."""

import statistics
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...paths import TOY_ADAPTER
from ...toy_models.detection import DetectionResult
from ...toy_models.flux.detector import detect_shapes as detect_flux_shapes
from ...toy_models.unet.detector import detect_shapes
from ..errors import UsageError
from .coco_layouts import generate_coco_cases, load_cases
from .flux_layouts import compute_flux_metrics, generate_flux_cases
from .metrics import Metrics, Pixels, Trial, compute_metrics
from .model_loading import ModelUnderTest
from .shape_layouts import COMMON_SETS, Case, generate_shape_cases, get_object_name

type GenerateFn = Callable[[str, str, Case], tuple[Pixels, float]]
"""Takes the image's cache name, the row and the case. Returns the image and its generation time in seconds."""


class EvaluationSuite(NamedTuple):
    cases_by_set: dict[str, list[Case]]
    detect_objects: Callable[[Pixels], DetectionResult]
    detector_description: str = "the project's detector for flat shapes"
    adapter_path: Path | None = None
    """A LayoutDiffuse adapter that was trained on the suite's classes."""
    get_class_name: Callable[[str], str] = str
    """Maps an object's name to the detector's class name."""
    compute_extra_metrics: Callable[[Sequence[Trial]], dict[str, float]] = lambda _: {}

    def run_trials(
        self, set_name: str, rows: Sequence[str], generate: GenerateFn
    ) -> tuple[dict[str, list[Trial]], dict[str, str]]:
        """Return the trials of each row that completed the set, and the error message of each row that failed."""
        cases = self.cases_by_set[set_name]
        class_names = [[self.get_class_name(get_object_name(region)) for region in case.layout] for case in cases]
        trials_by_row: dict[str, list[Trial]] = {row: [] for row in rows}
        errors_by_row = {}
        # The rows are interleaved, so that transient load on the machine affects their times equally.
        for index, case in enumerate(cases):
            print(f"{set_name}: layout {index + 1} of {len(cases)}", end="\r", flush=True)
            for row in list(trials_by_row):
                try:
                    pixels, seconds = generate(f"{set_name}/{row}/{index}", row, case)
                except Exception as error:  # A failure on the user's hardware is a result, and belongs in the report.
                    traceback.print_exc()
                    errors_by_row[row] = f"{type(error).__name__}: {error}"
                    del trials_by_row[row]
                else:
                    trial = Trial(case, class_names[index], pixels, self.detect_objects(pixels), seconds)
                    trials_by_row[row].append(trial)
        return trials_by_row, errors_by_row

    def score_trials(self, trials: Sequence[Trial]) -> Metrics:
        return {
            **compute_metrics(trials),
            **self.compute_extra_metrics(trials),
            "seconds": statistics.median(trial.seconds for trial in trials),
        }


def create_suite(
    model_under_test: ModelUnderTest,
    *,
    set_names: Sequence[str],
    seed: int,
    count: int,
    layouts_path: Path | None,
    use_coco_classes: bool,
) -> EvaluationSuite:
    """A toy model gets its shape layouts, unless `layouts_path` or `use_coco_classes` selects DETR."""
    toy_model_name = None if use_coco_classes or layouts_path else model_under_test.toy_model_name
    if toy_model_name == "unet":
        cases_by_set = {name: generate_shape_cases(name, seed, count) for name in set_names}
        return EvaluationSuite(cases_by_set, detect_shapes, adapter_path=TOY_ADAPTER)
    if unsupported_sets := [name for name in set_names if name not in COMMON_SETS]:
        raise UsageError(
            f"--sets {' '.join(unsupported_sets)} requires the toy UNet and its shape layouts. "
            f"Choose from {', '.join(COMMON_SETS)}."
        )
    if toy_model_name == "flux":
        cases_by_set = {name: generate_flux_cases(name, seed, count) for name in set_names}
        return EvaluationSuite(cases_by_set, detect_flux_shapes, compute_extra_metrics=compute_flux_metrics)

    from .detr import MODEL_ID, Detr  # Deferred, because importing it takes seconds.

    resolution = model_under_test.sampling.size
    if layouts_path:
        cases_by_set = {"layouts": load_cases(layouts_path, seed, count, resolution)}
    else:
        cases_by_set = {name: generate_coco_cases(name, seed, count, resolution) for name in set_names}
    detector = Detr()
    caveat = ", which has no class for this model's shapes" if model_under_test.toy_model_name else ""
    return EvaluationSuite(cases_by_set, detector, MODEL_ID + caveat, get_class_name=detector.get_class_name)
