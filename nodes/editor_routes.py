"""The HTTP routes through which the editor imports and merges layouts, so that the browser needs no readers."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from PIL import Image

from ..layout.datasets.image_io import apply_exif_orientation, get_oriented_size, is_transposed
from ..layout.editor.backdrop import create_name_warnings
from ..layout.editor.state import EditorState
from ..layout.errors import LayoutError
from ..layout.formats import ImportOptions, decode_text, parse_import_options
from ..layout.formats.coordinates import Canvas
from ..layout.regions import Layout
from ..patches.comfyui.notifications import get_prompt_server
from .import_route import IMPORT_PATH, handle_import_request
from .route_replies import Reply, create_error_reply

type Form = Mapping[str, Any]

OPTION_LABELS = {
    "width": "the canvas width",
    "height": "the canvas height",
    "index": "the image index",
    "class_names": "the class list",
    "coordinates": "the coordinate order",
    "units": "the units",
}
"""The import dialog's names for the import options."""


def _read_uploaded_text(form: Form, name: str) -> str:
    """Texts are uploaded as files, so that they are decoded in the same way as Layout Import's files."""
    if not isinstance(form.get(name), web.FileField):
        raise LayoutError("missing_upload", "The request has no file field `{name}`. Add it to the form.", name=name)
    return decode_text(form[name].file.read())


def _parse_options(form: Form) -> ImportOptions:
    class_names = form.get("names")
    if not class_names and "names_file" in form:
        class_names = _read_uploaded_text(form, "names_file")
    return parse_import_options(
        width=form.get("width", 0),
        height=form.get("height", 0),
        index=form.get("index", 0),
        class_names=class_names,
        coordinates=form.get("order"),
        units=form.get("units"),
        size_overrides_file=False,
    )


def _orient_layout(layout: Layout, canvas: Canvas, backdrop: web.FileField) -> tuple[Layout, Canvas]:
    """Browsers apply an image's EXIF orientation. Apply it to `layout` too, if `canvas` is the stored pixels' size."""
    # A browser displays some formats that Pillow does not open, such as SVG.
    with suppress(OSError, Image.DecompressionBombError), Image.open(backdrop.file) as image:
        size, orientation = get_oriented_size(image)
        if orientation and is_transposed(canvas, size):
            return apply_exif_orientation(layout, orientation), Canvas(width=canvas.height, height=canvas.width)
    return layout, canvas


def _import_layout(form: Form) -> Reply:
    """Import a file or text that the user opened in the editor. `size` is `[width, height]`, or None if unknown.

    The optional file `image` is the backdrop that was opened with it. Its name is the default of `index`.
    """
    text = _read_uploaded_text(form, "layout")
    backdrop = form["image"] if isinstance(form.get("image"), web.FileField) else None
    image_name = backdrop.filename if backdrop and "index" not in form else ""
    state = EditorState.parse_text(text, _parse_options(form), image_name)
    layout, canvas, warnings = state.layout, state.canvas, state.warnings
    images = state.annotation_file.images
    if backdrop:
        warnings = [*warnings, *create_name_warnings(images[state.image_index], backdrop.filename)]
    if backdrop and canvas:
        layout, canvas = _orient_layout(layout, canvas, backdrop)
    return {
        "layout": state.build_document(layout),
        "format": state.annotation_file.format,
        "warnings": [warning.format(OPTION_LABELS) for warning in dict.fromkeys(warnings)],
        "pictureCount": len(images),
        "index": state.image_index,
        "name": images[state.image_index].name,
        "size": [round(canvas.width), round(canvas.height)] if canvas else None,
    }


def _preview_node_output(form: Form) -> Reply:
    """Return the layout that the Layout Editor node would output for its value and its `start_from` (`source`)."""
    text = _read_uploaded_text(form, "layout")
    options = _parse_options(form)
    state = EditorState.parse_text(text, options)
    source = EditorState.parse_text(_read_uploaded_text(form, "source"), options).layout if "source" in form else None
    document = state.build_document(state.apply_edits(source).layout)
    return {"layout": document, "sourceChanged": state.is_source_changed(source)}


ROUTES = {"/layout_control/read": _import_layout, "/layout_control/show": _preview_node_output}


def _create_handler(create_reply: Callable[[Form], Reply]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle_request(request: web.Request) -> web.Response:
        try:
            reply = await asyncio.to_thread(create_reply, await request.post())
        except LayoutError as error:
            reply = create_error_reply(error, OPTION_LABELS)
        return web.json_response(reply)

    return handle_request


def register_routes() -> None:
    if server := get_prompt_server():
        for path, create_reply in ROUTES.items():
            server.routes.post(path)(_create_handler(create_reply))
        server.routes.post(IMPORT_PATH)(handle_import_request)
