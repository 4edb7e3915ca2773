"""Formats evaluation results as text, and draws them on their images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from ..errors import format_region_label
from ..messages import Message, format_value
from ..prompt.class_matching import is_misspelled_class
from ..regions import Shape
from ..visualization.font_fallback import select_font
from ..visualization.overlays import BACKGROUND_COLOR, draw_cropped_masks
from .matching import (
    IN_PLACE,
    MISPLACED,
    MISSING,
    UNCHECKED,
    EvaluationConfig,
    EvaluationResult,
    RasterCache,
    RegionMatch,
)
from .skipped_regions import generate_skip_warnings

EXTRA = "extra"
COLORS = {IN_PLACE: "#69db7c", MISPLACED: "#ffa94d", MISSING: "#ff6b6b", EXTRA: "#da77f2", UNCHECKED: "#74c0fc"}
TARGET_COLOR = "#868e96"
UNLABELED_NAME = "an object"


class _Outline(NamedTuple):
    shape: Shape
    label: str
    color: str


def format_report(results: Sequence[EvaluationResult], kept_indices: Sequence[int], config: EvaluationConfig) -> str:
    """Return a line of totals, then any warnings, then the details of each image."""
    checked_matches = _get_checked_matches(results)
    passing_count = sum(result.is_passing for result in results)
    in_place_count = sum(match.outcome == IN_PLACE for match in checked_matches)
    mean_score = sum(result.score for result in results) / len(results)
    lines = [
        f"{passing_count} of {len(results)} images pass. "
        f"{in_place_count} of {len(checked_matches)} objects are in place. Mean score {mean_score:.2f}."
    ]
    lines += map(str, generate_warnings(results, config))
    for index, result in enumerate(results):
        lines.append(format_heading(index, result, is_kept=index in kept_indices))
        lines += (f"  {line}" for line in _format_details(result, config.min_iou))
    return "\n".join(lines)


def list_findings(results: Sequence[EvaluationResult], config: EvaluationConfig) -> list[str]:
    """Return the lines of the report without its totals and headings, for API clients."""
    findings = list(map(str, generate_warnings(results, config)))
    for result in results:
        findings += _format_details(result, config.min_iou)
    return findings


def format_heading(image_index: int, result: EvaluationResult, *, is_kept: bool) -> str:
    heading = f"Image {image_index + 1} {'passes' if result.is_passing else 'fails'}: {result.score:.2f}"
    return f"{heading}, kept" if is_kept else heading


def _get_checked_matches(results: Sequence[EvaluationResult]) -> list[RegionMatch]:
    return [match for result in results for match in result.matches if match.outcome != UNCHECKED]


def generate_warnings(results: Sequence[EvaluationResult], config: EvaluationConfig) -> Iterator[Message]:
    """Yield the warnings that apply to the batch as a whole."""
    layouts = [[match.region for match in result.matches] for result in results]
    yield from generate_skip_warnings(layouts, config.skipped_phrases)
    checked_matches = _get_checked_matches(results)
    if not checked_matches:
        yield Message(
            "no_region_checked", "No region was checked, so even a blank image passes. Remove a phrase from `skip`."
        )
    if any(match.detection and not match.detection.label for match in checked_matches):
        yield Message(
            "detections_unlabeled", "The detections in `boxes` have no labels, so only positions were checked."
        )
    detected_phrases = {match.region.phrase for match in checked_matches if match.detection}
    checked_phrases = dict.fromkeys(match.region.phrase for match in checked_matches)
    yield from _explain_undetected([phrase for phrase in checked_phrases if phrase not in detected_phrases], results)
    if unverified_phrases := dict.fromkeys(
        region.phrase
        for result in results
        for region, outcome, detection, _ in result.matches
        if outcome == UNCHECKED and region.strength and not detection
    ):
        yield Message(
            "skipped_regions_unverified",
            "Skipped and not detected, so `layouts` has them as they were drawn: {phrases}.",
            phrases=", ".join(map(format_value, unverified_phrases)),
        )


def _explain_undetected(phrases: Sequence[str], results: Sequence[EvaluationResult]) -> Iterator[Message]:
    """Yield a warning for each phrase that is a near spelling of an unmatched label, and one for all the others."""
    labels = sorted({item.label for result in results for item in (*result.extras, *result.ignored_detections)})
    other_phrases = []
    for phrase in phrases:
        if label := next((label for label in labels if is_misspelled_class(phrase, label)), None):
            yield Message(
                "phrase_resembles_label",
                "{phrase!r} is missing in every image, but the detector found {label!r}. Check the phrase's spelling.",
                phrase=phrase,
                label=label,
            )
        else:
            other_phrases.append(phrase)
    if other_phrases:
        yield Message(
            "phrases_never_detected",
            "Missing in every image: {phrases}. Check the spelling. If it is correct and the images show the object, "
            "the detector does not support its class: put the phrase in `skip`.",
            phrases=", ".join(map(format_value, other_phrases)),
        )


def _format_details(result: EvaluationResult, min_iou: float) -> Iterator[str]:
    """Yield a line per missing or misplaced region, then the lists of unmatched detections."""
    for index, match in enumerate(result.matches):
        region_label = format_region_label(index, match.region.phrase)
        if match.outcome == MISSING:
            yield f"{region_label} is {MISSING}"
        elif match.outcome == MISPLACED:
            yield f"{region_label} is {MISPLACED}: IoU {match.iou:.2f}, under {min_iou:g}"
    for title, detections in (("Extra", result.extras), ("Also detected", result.ignored_detections)):
        if detections:
            labels = ", ".join(format_value(detection.label or UNLABELED_NAME) for detection in detections)
            yield f"{title}: {labels}"


def draw_result(image: Image.Image, result: EvaluationResult, heading: str, raster_cache: RasterCache) -> Image.Image:
    """Return `image` below a banner with `heading`. Matched regions are gray; the other outlines use `COLORS`."""
    outlines = _create_outlines(result)
    masks = [raster_cache.get_mask(outline.shape) for outline in outlines]
    labels = [outline.label for outline in outlines]
    colors = [outline.color for outline in outlines]
    annotated_image = draw_cropped_masks(image, masks, labels, 0.0, colors)

    font_size = max(14, min(image.size) // 22)
    banner_height = 2 * font_size
    canvas = Image.new("RGB", (image.width, image.height + banner_height), BACKGROUND_COLOR)
    canvas.paste(annotated_image, (0, banner_height))
    text, font = select_font(heading, font_size)
    text_color = COLORS[IN_PLACE if result.is_passing else MISSING]
    ImageDraw.Draw(canvas).text((font_size // 2, font_size // 3), text, text_color, font)
    return canvas


def _create_outlines(result: EvaluationResult) -> list[_Outline]:
    """Return the outlines in drawing order: first the matched regions, then the outcomes."""
    targets, outcomes = [], []
    for region, outcome, detection, iou in result.matches:
        if detection:
            target_label, label = "", f"{region.phrase} {iou:.2f}"
            if outcome == MISPLACED:
                target_label, label = f"expected: {region.phrase}", f"{MISPLACED}: {label}"
            elif outcome == UNCHECKED:
                label = f"{UNCHECKED}: {region.phrase}"
            targets.append(_Outline(region.shape, target_label, TARGET_COLOR))
            outcomes.append(_Outline(detection.shape, label, COLORS[outcome]))
        elif outcome == MISSING:
            outcomes.append(_Outline(region.shape, f"{MISSING}: {region.phrase}", COLORS[MISSING]))
    for detection in result.extras:
        outcomes.append(_Outline(detection.shape, f"{EXTRA}: {detection.label or UNLABELED_NAME}", COLORS[EXTRA]))
    return targets + outcomes
