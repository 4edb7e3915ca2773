"""Runs an API workflow for each layout in the given files, and collects the images. Run it again to resume.

It requires only Python's standard library and a running ComfyUI with Layout Control.
"""

import argparse
import copy
import hashlib
import http.client
import itertools
import json
import re
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

type JsonObject = dict[str, Any]
type Workflow = JsonObject

NOTICES_KEY = "layout_control_notices"
IMPORT_NODE = "LayoutControlImport"
EDITOR_NODE = "LayoutControlEditor"
CHECK_NODE = "LayoutControlCheck"
DATASET_NODE = "LayoutControlSaveDataset"
TEXT_ENCODE_NODE = "LayoutControlTextEncode"
CONDITIONING_NODE = "LayoutControlToConditioning"
CROP_NODE = "LayoutControlCropRegions"
FIT_NODE = "LayoutControlFit"
REGION_IMAGE_NODE = "LayoutControlRegionImage"
REGION_MASK_NODE = "LayoutControlRegionMask"
BYPASS_INPUTS = {
    "LayoutControlRegionLoRA": "model",
    "LayoutControlRegionConditioning": "conditioning",
    REGION_IMAGE_NODE: "conditioning",
}
"""For each node that selects regions by `phrase` and modifies one of its inputs: that input's name."""
PASSTHROUGH_IMPORT_INPUTS = {
    "width": 0,
    "height": 0,
    "file": "(use the text)",
    "index": 0,
    "class_names": "",
    "coordinates": "as the format says",
    "polygons_as_boxes": False,
    "units": "as the format says",
}
"""The inputs with which Layout Import reads layout JSON unchanged."""
OPTION_LABELS = {
    "width": "the `--canvas` width",
    "height": "the `--canvas` height",
    "class_names": "the `--class-names` file",
    "coordinates": "`--coordinates`",
    "units": "`--units`",
    "polygons_as_boxes": "`--polygons-as-boxes`",
}
"""This command's name for each input of Layout Import that it can set. The server uses them in its messages."""
IMAGE_SUFFIX_PATTERN = re.compile(r"(?i)\.(avif|bmp|gif|jfif|jpe?g|png|tiff?|webp)$")
MAX_OUTPUT_PIXELS = 2048**2
"""A larger size in a layout file is that of a photograph, and not one to sample at."""
POLL_INTERVAL_SECONDS = 0.05
QUEUE_CHECK_INTERVAL_SECONDS = 1
REQUEST_TIMEOUT_SECONDS = 300
GATEWAY_ERROR_STATUSES = (502, 503, 504)
PROGRESS_BAR_WIDTH = 30
MAX_LISTED_TITLES = 20


class RequestRejectedError(RuntimeError):
    """The server rejected a request without running it. The argument is the response body."""


class PromptFailedError(RuntimeError):
    """A prompt raised an error, was interrupted, or is no longer known to the server."""


def send_request(url: str, body: Any = None, method: str | None = None) -> bytes:
    """Send a GET request, or a POST request with `body` as JSON, and return the response body."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    try:
        with urllib.request.urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        if error.code in GATEWAY_ERROR_STATUSES:  # A proxy cannot reach ComfyUI.
            raise
        raise RequestRejectedError(error.read().decode()) from None


def request_json(url: str, body: Any = None) -> Any:
    return json.loads(send_request(url, body))


def queue_prompt(server: str, workflow: Workflow) -> str:
    """Return the prompt id."""
    return str(request_json(f"{server}/api/prompt", {"prompt": workflow})["prompt_id"])


def wait_for_history_entry(server: str, prompt_id: str) -> JsonObject:
    """Return the history entry of a prompt once it has succeeded. Raise `PromptFailedError` if it cannot."""
    next_queue_check_time = 0.0
    while True:
        is_queued = True
        # The queue is read before the history, because a prompt may move from one to the other in between.
        if time.monotonic() >= next_queue_check_time:
            queues = request_json(f"{server}/api/queue").values()
            is_queued = any(item[1] == prompt_id for queue in queues for item in queue)
            next_queue_check_time = time.monotonic() + QUEUE_CHECK_INTERVAL_SECONDS
        if entry := request_json(f"{server}/api/history/{prompt_id}").get(prompt_id):
            break
        if not is_queued:
            raise PromptFailedError(
                f"The prompt {prompt_id} is in neither ComfyUI's queue nor its history: it was deleted, or ComfyUI "
                "was restarted. Run the same command to queue it again."
            )
        time.sleep(POLL_INTERVAL_SECONDS)
    for event, details in entry["status"]["messages"]:
        if event == "execution_error":
            raise PromptFailedError(f"{details['node_type']}: {details['exception_message']}".strip())
        if event == "execution_interrupted":
            raise PromptFailedError(f"{details['node_type']}: cancelled. Run the same command to queue it again.")
    return dict(entry)


def wait_for_outputs(server: str, prompt_id: str) -> JsonObject:
    """Return the prompt's `ui` outputs by node id. Raise `PromptFailedError` if it does not succeed."""
    return dict(wait_for_history_entry(server, prompt_id)["outputs"])


def _list_notices(entry: JsonObject) -> list[str]:
    """Return the pack's warnings in a history entry: those in node outputs, then those raised during sampling."""
    extra_data = entry["prompt"][3]
    node_warnings = [warning for output in entry["outputs"].values() for warning in output.get(NOTICES_KEY, [])]
    return node_warnings + [notice["message"] for notice in extra_data.get(NOTICES_KEY, [])]


def download_images(server: str, outputs: JsonObject) -> list[bytes]:
    """Return the image files that a prompt saved. Previews are excluded."""
    images = [image for output in outputs.values() for image in output.get("images", [])]
    return [
        send_request(f"{server}/api/view?{urllib.parse.urlencode(image)}")
        for image in images
        if image["type"] == "output"
    ]


def _create_output_file_url(server: str, path: PurePosixPath) -> str:
    query = urllib.parse.urlencode({"filename": path.name, "subfolder": path.parent, "type": "output"})
    return f"{server}/api/view?{query}"


def _has_output_file(server: str, path: PurePosixPath) -> bool:
    try:
        send_request(_create_output_file_url(server, path), method="HEAD")
    except RequestRejectedError:
        return False
    return True


def _find_nodes(workflow: Workflow, class_type: str) -> dict[str, JsonObject]:
    """Return the inputs of each node of `class_type`, by node id."""
    return {node_id: node["inputs"] for node_id, node in workflow.items() if node["class_type"] == class_type}


def _get_first_node_inputs(workflow: Workflow, class_type: str) -> JsonObject:
    """Return an empty dictionary if the workflow has no such node."""
    return next(iter(_find_nodes(workflow, class_type).values()), {})


def _select_widget_values(inputs: JsonObject, *names: str) -> JsonObject:
    """Return those of the named inputs that are constants. A link is a list."""
    return {name: inputs[name] for name in names if name in inputs and not isinstance(inputs[name], list)}


def _find_upstream_ids(workflow: Workflow, values: Sequence[Any]) -> set[str]:
    """Return the ids of the nodes that the links among `values` depend on, directly or not."""
    node_ids: set[str] = set()
    pending_values = list(values)
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, list) and value[0] in workflow and value[0] not in node_ids:
            node_ids.add(value[0])
            pending_values += workflow[value[0]]["inputs"].values()
    return node_ids


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


class LayoutTask(NamedTuple):
    title: str
    """Identifies the layout in messages."""
    file_stem: str
    """The prefix of its images' file names."""
    source: str
    """An id that changes only with this layout, and not with the rest of its file. Datasets store it."""
    record: JsonObject
    """The layout with its size, caption and file name, in a form that Layout Import reads."""
    output_size: JsonObject
    """The `width` and `height` to sample at. It is empty to keep the workflow's."""
    matched_phrases: Sequence[str]
    """The phrases that the workflow's nodes select and that the layout has."""

    @property
    def has_enabled_regions(self) -> bool:
        return any(region.get("strength", 1) for region in self.record["layout"]["regions"])


class ImportedFile(NamedTuple):
    images: list[JsonObject]
    """As the import route returns them."""
    errors: list[str]
    """One for each image that was left out, or one for the whole file."""
    warnings: list[str]


class LayoutImporter:
    """Imports layout files on the server. The command's options override the workflow's Layout Import inputs."""

    def __init__(self, server: str, args: argparse.Namespace, workflow: Workflow) -> None:
        self._url = f"{server}/api/layout_control/import"
        self._args = args
        self._workflow = workflow

    def import_file(self, file: Path) -> ImportedFile:
        try:
            reply = self._import_text(file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            return ImportedFile([], ["The file is not UTF-8 text. Save it with UTF-8 encoding."], [])
        except RequestRejectedError as error:
            return ImportedFile([], [f"The server rejected the request to {self._url}: {error}"], [])
        if "error" in reply:
            return ImportedFile([], [reply["error"]], [])
        return ImportedFile(
            images=reply["images"],
            errors=[error["message"] for error in reply["left_out"]],
            warnings=[warning["message"] for warning in reply["warnings"]],
        )

    def _import_text(self, text: str) -> JsonObject:
        # `megapixels` is not passed on: each run scales its own size, so a layout's `source` is the same for any model.
        import_inputs = _get_first_node_inputs(self._workflow, IMPORT_NODE)
        workflow_options = _select_widget_values(import_inputs, *OPTION_LABELS)
        command_options = self._read_command_options()
        labels = OPTION_LABELS | {
            name: f"the workflow's `{name}`"
            for name, value in workflow_options.items()
            if name not in command_options and value != PASSTHROUGH_IMPORT_INPUTS[name]
        }
        body = workflow_options | command_options | {"text": text, "option_labels": labels}
        body["phrases"] = list(_get_selected_phrases(self._workflow).values())
        reply = request_json(self._url, body)
        if reply.get("needs") == "canvas" and not import_inputs:
            editor_inputs = _get_first_node_inputs(self._workflow, EDITOR_NODE)
            reply = request_json(self._url, body | _select_widget_values(editor_inputs, "width", "height"))
        return dict(reply)

    def _read_command_options(self) -> JsonObject:
        """Return the options that the command line sets, by the names of Layout Import's inputs."""
        options: JsonObject = {}
        if self._args.canvas:
            options["width"], options["height"] = self._args.canvas
        if self._args.class_names:
            options["class_names"] = self._args.class_names.read_text(encoding="utf-8-sig")
        if self._args.coordinates:
            options["coordinates"] = self._args.coordinates
        if self._args.units:
            options["units"] = self._args.units
        if self._args.polygons_as_boxes:
            options["polygons_as_boxes"] = True
        return options


def _image_to_record(image: JsonObject) -> JsonObject:
    """A stored `source` contains a digest of the result, so its keys and types, such as string sizes, are fixed."""
    return {
        "width": str(image["width"]),
        "height": str(image["height"]),
        "caption": image["caption"],
        "filename": image["name"],
        "layout": image["layout"],
    }


def _compute_record_digest(record: JsonObject) -> str:
    """Digest the record as layout JSON 2, so that a `source` stored by an earlier release stays valid."""
    regions = [{key: value for key, value in region.items() if key != "id"} for region in record["layout"]["regions"]]
    return _compute_digest(record | {"layout": {"version": 2, "regions": regions}})


def _select_output_size(image: JsonObject) -> JsonObject:
    """Return a scene's stated size. That of an annotated photograph is unrelated to the sizes that a model supports."""
    is_photograph = IMAGE_SUFFIX_PATTERN.search(image["name"]) or image["width"] * image["height"] > MAX_OUTPUT_PIXELS
    return _select_widget_values(image, "width", "height") if image["has_size"] and not is_photograph else {}


def _create_tasks(
    file: Path, file_number: int, imported: ImportedFile, keeps_size: bool, numbers_layouts: bool
) -> Iterator[LayoutTask]:
    """With `numbers_layouts`, the file stems of a file with several layouts sort in that file's order."""
    is_single_image = len(imported.images) + len(imported.errors) == 1
    occurrences = Counter[str]()
    digit_count = max(4, len(str(len(imported.images))))
    for layout_number, image in enumerate(imported.images, 1):
        record = _image_to_record(image)
        title, file_stem, name = str(file), f"{file_number:04}_{file.stem}", file.name
        if not is_single_image:
            name = PurePosixPath(image["name"].replace("\\", "/")).name
            label = name if IMAGE_SUFFIX_PATTERN.search(name) else image["name"]
            title += f", {label}"
            stem = IMAGE_SUFFIX_PATTERN.sub("", label)[:60]
            if numbers_layouts:
                file_stem += f"_{layout_number:0{digit_count}}"
            file_stem += "_" + "".join(char if char.isalnum() else "_" for char in stem)
        source = f"{name} {_compute_record_digest(record)}"
        occurrences[source] += 1
        if occurrences[source] > 1:
            source += f"-{occurrences[source]}"
        output_size = {} if keeps_size else _select_output_size(image)
        yield LayoutTask(title, file_stem, source, record, output_size, image["matched_phrases"])


def _get_selected_phrases(workflow: Workflow) -> dict[str, str]:
    """Return the constant `phrase` of each node that selects regions by it, by node id."""
    return {
        node_id: node["inputs"]["phrase"]
        for node_id, node in workflow.items()
        if node["class_type"] in (*BYPASS_INPUTS, REGION_MASK_NODE) and isinstance(node["inputs"].get("phrase"), str)
    }


def _find_prompt_node_ids(workflow: Workflow) -> list[str]:
    """Return the positive Layout Text Encode nodes, or else the positive CLIP Text Encode if there is only one.

    A detailer's are excluded, because each crop has its own caption.
    """
    excluded_ids = _find_linked_ids(workflow, "negative") - _find_linked_ids(workflow, "positive")
    for node_id, inputs in _find_nodes(workflow, TEXT_ENCODE_NODE).items():
        if not _find_upstream_ids(workflow, [inputs.get("layout")]).isdisjoint(_find_nodes(workflow, CROP_NODE)):
            excluded_ids.add(node_id)
    if node_ids := [node_id for node_id in _find_nodes(workflow, TEXT_ENCODE_NODE) if node_id not in excluded_ids]:
        return node_ids
    node_ids = [node_id for node_id in _find_nodes(workflow, "CLIPTextEncode") if node_id not in excluded_ids]
    return node_ids if len(node_ids) == 1 else []


def _find_linked_ids(workflow: Workflow, input_name: str) -> set[str]:
    """Return the ids of the nodes that are linked directly to an input with this name."""
    values = (node["inputs"].get(input_name) for node in workflow.values())
    return {value[0] for value in values if isinstance(value, list)}


def _set_layout(workflow: Workflow, task: LayoutTask) -> None:
    if import_inputs := _get_first_node_inputs(workflow, IMPORT_NODE):
        import_inputs.update(PASSTHROUGH_IMPORT_INPUTS, text=json.dumps(task.record))
    else:
        _get_first_node_inputs(workflow, EDITOR_NODE)["layout"] = json.dumps(task.record["layout"])
    fit_nodes = _find_nodes(workflow, FIT_NODE)
    source_size = {f"source_{name}": value for name, value in task.output_size.items()}
    for inputs in fit_nodes.values():
        inputs |= {name: source_size[name] for name in _select_widget_values(inputs, *source_size)}
    for node in workflow.values():
        node_type = node["class_type"]
        has_image_size = node_type == REGION_IMAGE_NODE or re.fullmatch(r"Empty\w*Latent\w*", node_type)
        if node_type == EDITOR_NODE or (has_image_size and not fit_nodes):
            inputs = node["inputs"]
            inputs |= {name: task.output_size[name] for name in _select_widget_values(inputs, *task.output_size)}


def _set_global_prompt(workflow: Workflow, caption: str) -> None:
    """A `text` that the workflow computes from Layout Import, such as the caption with a style, is kept."""
    for node_id in _find_prompt_node_ids(workflow):
        inputs = workflow[node_id]["inputs"]
        if _find_upstream_ids(workflow, [inputs.get("text")]).isdisjoint(_find_nodes(workflow, IMPORT_NODE)):
            inputs["text"] = caption


def _bypass_selectors(workflow: Workflow, phrases: set[str]) -> None:
    """Link the consumers of each node that selects one of `phrases` to its input, or to an empty mask."""
    for node_id, phrase in _get_selected_phrases(workflow).items():
        if phrase not in phrases:
            continue
        node = workflow.pop(node_id)
        if node["class_type"] == REGION_MASK_NODE:
            size = {name: node["inputs"].get(name, 512) for name in ("width", "height")}
            workflow[node_id] = {"class_type": "SolidMask", "inputs": {"value": 0.0, **size}}
            continue
        link = node["inputs"].get(BYPASS_INPUTS[node["class_type"]])
        for inputs in (consumer["inputs"] for consumer in workflow.values()):
            inputs |= {name: link for name, value in inputs.items() if value == [node_id, 0]}


class Journal:
    """An append-only log with one JSON line per queued prompt and per finished prompt. A truncated line is ignored.

    Every attribute is indexed by a key that identifies a workflow and a layout.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.attempt_counts = Counter[str]()
        self.image_counts = Counter[str]()
        self.empty_run_counts = Counter[str]()
        self.pending_prompt_ids: dict[str, str] = {}
        self.rejection_reasons: dict[str, str] = {}
        text = path.read_text() if path.exists() else ""
        for line in text.splitlines():
            with suppress(json.JSONDecodeError):
                self._apply_event(json.loads(line))

    def record_queued(self, key: str, prompt_id: str) -> None:
        self._append_event({"key": key, "job": prompt_id})

    def record_finished(self, key: str, image_count: int, rejection_reason: str) -> None:
        self._append_event({"key": key, "made": image_count, "reason": rejection_reason})

    def record_failed(self, key: str) -> None:
        self._append_event({"key": key})

    def _append_event(self, event: JsonObject) -> None:
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(event))
        self._apply_event(event)

    def _apply_event(self, event: JsonObject) -> None:
        key = event["key"]
        self.pending_prompt_ids.pop(key, None)
        if prompt_id := event.get("job"):
            self.attempt_counts[key] += 1
            self.pending_prompt_ids[key] = prompt_id
        elif (image_count := event.get("made")) is not None:
            self.image_counts[key] += image_count
            if not image_count:
                self.empty_run_counts[key] += 1
            self.rejection_reasons[key] = event.get("reason") or self.rejection_reasons.get(key, "")


class ProgressBar:
    def __init__(self, initial_count: int, total_count: int) -> None:
        self._initial_count = initial_count
        self._total_count = total_count
        self._new_count = 0
        self._start_time = time.monotonic()

    def add_images(self, count: int) -> None:
        self._new_count += count
        self.print_status()

    def print_status(self) -> None:
        count = self._initial_count + self._new_count
        bar = "#" * (PROGRESS_BAR_WIDTH * count // max(self._total_count, 1))
        line = f"[{bar:.<{PROGRESS_BAR_WIDTH}}] {count} of {self._total_count} images"
        if self._new_count > 0 and count < self._total_count:
            seconds_per_image = (time.monotonic() - self._start_time) / self._new_count
            minutes, seconds = divmod(int(seconds_per_image * (self._total_count - count)), 60)
            line += f", {minutes}:{seconds:02} left"
        print(f"\r{line:<79}" if sys.stdout.isatty() else f"{line}\n", end="", flush=True)


class BatchRunner:
    def __init__(self, args: argparse.Namespace, workflow: Workflow) -> None:
        self._args = args
        self._server = args.server.rstrip("/")
        self._workflow = workflow
        self._target_count = args.count or 1
        self._journal = Journal(args.out.with_name(args.out.name + ".progress"))
        self._dataset_node_id = next(iter(_find_nodes(workflow, DATASET_NODE)), None)
        self._matched_phrases: set[str] = set()
        """The selected phrases that any layout has. For another phrase, the node raises its error."""
        self.failures: list[str] = []

    def run_tasks(self) -> None:
        all_tasks = self._import_tasks()
        tasks = [task for task in all_tasks if self._should_sample(task)]
        if skipped_tasks := [task for task in all_tasks if not self._should_sample(task)]:
            noun = "image" if len(skipped_tasks) == 1 else "images"
            _print_warning(
                f"Skipped {len(skipped_tasks)} {noun} with no region of `strength` above 0"
                f"{'' if self._dataset_node_id else ' and no caption'}: {_format_titles(skipped_tasks)}"
            )
        self._matched_phrases = {phrase for task in tasks for phrase in task.matched_phrases}
        self._warn_of_unused_text(tasks)
        self._warn_of_missing_captions(tasks)
        image_counts = self._count_existing_images(tasks)
        initial_count = sum(min(image_counts[task.source], self._target_count) for task in tasks)
        progress = ProgressBar(initial_count, total_count=self._target_count * len(tasks))
        progress.print_status()
        for task in tasks:
            self._run_task(task, image_counts[task.source], progress)

    def _should_sample(self, task: LayoutTask) -> bool:
        """A caption alone describes an image, such as an establishing shot, but gives a dataset no labels."""
        return task.has_enabled_regions or bool(task.record["caption"] and not self._dataset_node_id)

    def _import_tasks(self) -> list[LayoutTask]:
        importer = LayoutImporter(self._server, self._args, self._workflow)
        keeps_size = bool(self._args.keep_size or self._args.canvas)
        tasks: list[LayoutTask] = []
        for file_number, file in enumerate(self._args.layouts, 1):
            imported = importer.import_file(file)
            self.failures += [f"{file}: {error}" for error in imported.errors]
            for warning in imported.warnings:
                _print_warning(f"{file}: {warning}")
            create_tasks = partial(_create_tasks, file, file_number, imported, keeps_size)
            # A directory that an earlier release started keeps its names, which have no layout number.
            has_unnumbered_images = any(
                (self._args.out / f"{task.file_stem}_1.png").exists() for task in create_tasks(numbers_layouts=False)
            )
            tasks += create_tasks(numbers_layouts=not has_unnumbered_images)
        return tasks

    def _warn_of_unused_text(self, tasks: list[LayoutTask]) -> None:
        has_captions = any(task.record["caption"] for task in tasks)
        if has_captions and not self._args.keep_prompt and not _find_prompt_node_ids(self._workflow):
            _print_warning("The captions are not used as prompts. Encode the positive prompt with Layout Text Encode.")
        regions = (region for task in tasks for region in task.record["layout"]["regions"])
        has_encoder = any(_find_nodes(self._workflow, name) for name in (TEXT_ENCODE_NODE, CONDITIONING_NODE))
        if not has_encoder and any("prompt" in region or "text" in region for region in regions):
            _print_warning("The regions' `prompt` and `text` are not used. Add Layout Text Encode and Layout Apply.")

    def _warn_of_missing_captions(self, tasks: list[LayoutTask]) -> None:
        uncaptioned_tasks = [task for task in tasks if not task.record["caption"]]
        uses_captions = not self._args.keep_prompt and _find_prompt_node_ids(self._workflow)
        if uses_captions and 0 < len(uncaptioned_tasks) < len(tasks):
            _print_warning(
                "These layouts have no caption, so they use the workflow's prompt, unlike the others: "
                + _format_titles(uncaptioned_tasks)
            )

    def _compute_journal_key(self, task: LayoutTask) -> str:
        return _compute_digest(self._workflow, task.source)

    def _count_existing_images(self, tasks: list[LayoutTask]) -> Counter[str]:
        """Return the counts by `source`. For a dataset, its files are authoritative, not the journal."""
        if not self._dataset_node_id:
            return Counter({task.source: self._journal.image_counts[self._compute_journal_key(task)] for task in tasks})
        directory = PurePosixPath(self._workflow[self._dataset_node_id]["inputs"]["folder"])
        try:
            images = request_json(_create_output_file_url(self._server, directory / "annotations.json"))["images"]
        except (RequestRejectedError, KeyError, ValueError):
            images = []  # The file does not exist yet, or it is invalid, which the node will report.
        sources = {task.source for task in tasks}
        return Counter(
            image["source"]
            for image in images
            if image.get("source") in sources and _has_output_file(self._server, directory / image["file_name"])
        )

    def _run_task(self, task: LayoutTask, image_count: int, progress: ProgressBar) -> None:
        """Run prompts until the layout has enough images, a prompt fails, or `--tries` prompts have kept no image."""
        key = self._compute_journal_key(task)
        while image_count < self._target_count:
            if self._journal.empty_run_counts[key] >= self._args.tries:
                self.failures.append(self._format_tries_exhausted(task, key, image_count))
                return
            try:
                new_image_count = self._run_prompt(task, key, image_count)
            except PromptFailedError as error:
                self._journal.record_failed(key)
                self.failures.append(f"{task.title}: {error}")
                return
            progress.add_images(min(new_image_count, self._target_count) - image_count)
            image_count = new_image_count

    def _format_tries_exhausted(self, task: LayoutTask, key: str, image_count: int) -> str:
        message = (
            f"{task.title}: Skipped with {image_count} of {self._target_count} images saved, because the number of "
            f"runs that kept no image reached --tries ({self._args.tries}). Increase --tries to continue."
        )
        reason = self._journal.rejection_reasons[key]
        return f"{message} Last Layout Check findings:\n{reason}" if reason else message

    def _run_prompt(self, task: LayoutTask, key: str, image_count: int) -> int:
        """Run one prompt, or resume one from before an interruption. Return the layout's new image count."""
        resumed_entry = self._resume_prompt(key)
        entry = resumed_entry or wait_for_history_entry(self._server, self._submit_prompt(task, key, image_count))
        outputs = entry["outputs"]
        if self._dataset_node_id:
            dataset_output = outputs.get(self._dataset_node_id, {})
            new_image_count = max([image_count, *dataset_output.get("of_source", [])])
            # `image_count` may already include the images of a resumed prompt.
            saved_count = len(dataset_output.get("images", ())) if resumed_entry else new_image_count - image_count
        else:
            saved_count = self._save_images(task, outputs, image_count)
            new_image_count = image_count + saved_count
        for notice in _list_notices(entry):
            _print_warning(f"{task.title}: {notice}")
        rejection_reason = "" if saved_count else _format_check_findings(self._workflow, outputs)
        self._journal.record_finished(key, saved_count, rejection_reason)
        return new_image_count

    def _resume_prompt(self, key: str) -> JsonObject | None:
        """Return the history entry of an earlier command's unfinished prompt, if there is one and it succeeds."""
        if prompt_id := self._journal.pending_prompt_ids.get(key):
            with suppress(PromptFailedError):
                return wait_for_history_entry(self._server, prompt_id)
        return None

    def _submit_prompt(self, task: LayoutTask, key: str, image_count: int) -> str:
        """Return the prompt id. It is recorded before the request, so that an interruption cannot lose the prompt."""
        workflow = self._build_workflow(task, self._journal.attempt_counts[key], image_count)
        prompt_id = str(uuid.uuid4())
        self._journal.record_queued(key, prompt_id)
        reply = request_json(f"{self._server}/api/prompt", {"prompt": workflow, "prompt_id": prompt_id})
        if reply["node_errors"]:  # ComfyUI accepts a partly valid graph and runs the valid part.
            raise RequestRejectedError(json.dumps(reply))
        return prompt_id

    def _save_images(self, task: LayoutTask, outputs: JsonObject, image_count: int) -> int:
        """Write the prompt's images to the output directory, up to `--count` per layout. Return how many."""
        images = download_images(self._server, outputs)
        if self._args.count:
            images = images[: self._target_count - image_count]
        for number, image in enumerate(images, image_count + 1):
            _write_numbered_image(self._args.out, task.file_stem, number, image)
        return len(images)

    def _build_workflow(self, task: LayoutTask, attempt: int, image_count: int) -> Workflow:
        """Return a copy of the workflow with the task's layout and, unless it is a single first run, derived seeds."""
        workflow = copy.deepcopy(self._workflow)
        _set_layout(workflow, task)
        if task.record["caption"] and not self._args.keep_prompt:
            _set_global_prompt(workflow, task.record["caption"])
        _bypass_selectors(workflow, self._matched_phrases.difference(task.matched_phrases))
        if self._dataset_node_id:
            workflow[self._dataset_node_id]["inputs"].update(source=task.source, limit=self._args.count or 0)
        if self._dataset_node_id or self._args.count or attempt:
            for node, name in itertools.product(workflow.values(), ("seed", "noise_seed")):
                if isinstance(seed := node["inputs"].get(name), int):
                    node["inputs"][name] = int(_compute_digest(seed, task.source, attempt, image_count), 16) % 2**31
        return workflow


def _format_titles(tasks: Sequence[LayoutTask]) -> str:
    titles = "; ".join(task.title for task in tasks[:MAX_LISTED_TITLES])
    return f"{titles}; and {len(tasks) - MAX_LISTED_TITLES} more" if len(tasks) > MAX_LISTED_TITLES else titles


def _format_check_findings(workflow: Workflow, outputs: JsonObject) -> str:
    """Return the distinct findings of every Layout Check node, one per indented line."""
    check_outputs = (outputs.get(node_id, {}) for node_id in _find_nodes(workflow, CHECK_NODE))
    findings = (finding for output in check_outputs for finding in output.get("findings", []))
    return "\n".join(f"  {finding}" for finding in dict.fromkeys(findings))


def _write_numbered_image(directory: Path, stem: str, first_number: int, image: bytes) -> None:
    """Write atomically under the first number that is unused or already has identical content."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = (directory / f"{stem}_{number}.png" for number in itertools.count(first_number))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == image)
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_bytes(image)
    temporary_path.replace(path)


def _print_warning(message: str) -> None:
    """On a terminal, end the progress bar's line first."""
    print(f"\n{message}" if sys.stdout.isatty() else message, file=sys.stderr)


def _format_validation_errors(response_body: str) -> str:
    """Return one line per error in a response from /prompt, or the body itself if it has another structure."""
    try:
        reply = json.loads(response_body)
        errors = [(node["class_type"], error) for node in reply["node_errors"].values() for error in node["errors"]]
        errors = errors or [("Workflow", reply["error"])]
        return "\n".join(f"{location}: {error['message']}. {error['details']}" for location, error in errors)
    except (KeyError, TypeError, ValueError):
        return response_body


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"the value is {text}; expected 1 or more")
    return int(text)


def _create_argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workflow", type=Path, help="a workflow in API format, with a Layout Import or a Layout Editor")
    parser.add_argument("out", type=Path, help="the output directory, or the dataset's name if the workflow saves one")
    parser.add_argument("layouts", type=Path, nargs="+", help="files in any format that Layout Import reads")
    parser.add_argument("--server", default="http://127.0.0.1:8188", help="ComfyUI's URL (default: %(default)s)")
    parser.add_argument(
        "--count", type=_parse_positive_int, help="images to keep per layout (default: those of one run)"
    )
    parser.add_argument(
        "--tries", type=_parse_positive_int, default=5, help="skip a layout after this many runs that kept no image"
    )
    parser.add_argument(
        "--canvas",
        type=_parse_positive_int,
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="the image size that pixel coordinates refer to",
    )
    parser.add_argument("--coordinates", help='the order of a box\'s four values, such as "x0 y0 x1 y1"')
    parser.add_argument(
        "--units", help="the units of the coordinates, as in Layout Import. An invalid value lists the choices"
    )
    parser.add_argument("--class-names", type=Path, help="a classes.txt or a data.yaml")
    parser.add_argument("--polygons-as-boxes", action="store_true", help="import each polygon as its bounding box")
    parser.add_argument("--keep-prompt", action="store_true", help="do not replace the workflow's prompt by a caption")
    parser.add_argument("--keep-size", action="store_true", help="do not replace the workflow's size by a scene's")
    return parser


def _parse_arguments() -> tuple[argparse.Namespace, Workflow]:
    """Return the arguments and the validated workflow, with its dataset directory set from `out`."""
    parser = _create_argument_parser()
    args = parser.parse_args()
    for path in filter(None, (args.workflow, args.class_names, *args.layouts)):
        if not path.is_file():
            parser.error(f"the file {path} does not exist.")
    try:
        workflow = json.loads(args.workflow.read_bytes())
        class_types = {node["class_type"] for node in workflow.values()}
    except (AttributeError, KeyError, TypeError, ValueError):
        parser.error(f"{args.workflow} is not in API format. Use Export (API), or a file from workflows/api.")
    if class_types.isdisjoint((IMPORT_NODE, EDITOR_NODE)):
        parser.error(f"{args.workflow} has no Layout Import and no Layout Editor. Add one to receive the layouts.")
    if len(dataset_nodes := _find_nodes(workflow, DATASET_NODE)) > 1:
        parser.error(f"{args.workflow} has {len(dataset_nodes)} Layout Save Dataset nodes; expected at most 1.")
    if dataset_nodes and args.out.parts != (args.out.name,):
        parser.error(
            f"`out` is the path {args.out}, but the workflow saves a dataset in ComfyUI's output directory. "
            "Pass only the dataset's name."
        )
    args.out = args.out.resolve()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for inputs in dataset_nodes.values():
        inputs["folder"] = args.out.name
    return args, workflow


def main() -> None:
    runner = BatchRunner(*_parse_arguments())
    try:
        runner.run_tasks()
    except RequestRejectedError as error:
        runner.failures.append(f"ComfyUI rejected the workflow.\n{_format_validation_errors(str(error))}")
    except (OSError, http.client.HTTPException) as error:
        runner.failures.append(f"Stopped: {error}. Check that ComfyUI is running, and run the same command to resume.")
    except KeyboardInterrupt:
        runner.failures.append("Interrupted. Run the same command to resume.")
    if sys.stdout.isatty():
        print()
    sys.exit("\n".join(runner.failures) or None)


if __name__ == "__main__":
    main()
