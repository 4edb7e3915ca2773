"""Imported files, the `start_from` input and backdrop images in the editor. None of these depends on the renderer."""

import io
import json
from urllib.parse import urlencode

import numpy as np
import pytest
from helpers.editor_page import (
    CHANGE_TRACKER,
    EDITOR,
    EXPORT,
    IMPORT,
    approx_coordinates,
    find_node,
    is_post_to,
    read_workflow_file,
    remove_generated_id,
    serialize_layout,
)
from helpers.layouts import DATA
from layout_control.layout.editor.region_matching import RANDOM_ID
from layout_control.layout.formats import read_layout
from layout_control.layout.formats.annotations import PERCENT, UNITS
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from docs.queue_layouts import send_request
from tools.comfyui.workflows import TOY_INPUTS, TOY_TEMPLATE
from tools.toy_models.unet.detector import detect_shapes

pytestmark = pytest.mark.browser

SCENE_REGIONS = json.loads((DATA / "scene.json").read_text())["regions"]
DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.5, 0.5]}


def get_import_message(editor_page):
    return editor_page.editor.locator(".lc-import-dialog").get_by_role("alert")


def expect_import_response(editor_page):
    return editor_page.page.expect_response(is_post_to("/layout_control/read"))


def run_and_export_regions(editor_page):
    return list(map(remove_generated_id, json.loads(editor_page.run_workflow()["3"]["text"][0])["regions"]))


def download_saved_image(editor_page, server):
    image = editor_page.page.evaluate(f"app.nodeOutputs[{find_node('SaveImage')}.id].images[0]")
    return np.asarray(Image.open(io.BytesIO(send_request(f"{server.address}/api/view?{urlencode(image)}"))))


def test_imported_file_is_edited_sampled_and_saved(editor_page, server, tmp_path):
    page, editor, path = editor_page.page, editor_page.editor, tmp_path / "objects.txt"
    path.write_text("a red circle, 20, 20, 100, 100\na blue sqare, 130, 20, 100, 100\n")
    editor_page.open_as_template(read_workflow_file(TOY_TEMPLATE))
    editor_page.pan_to_editor()
    with page.expect_file_chooser() as file_chooser:
        editor_page.click_button("Open")
    file_chooser.value.set_files(path)
    editor.get_by_label("Coordinate order").select_option("x y width height")
    expect(editor.get_by_label("Units").locator("option")).to_have_text(["auto", *UNITS])
    editor_page.click_button("Read")
    expect(editor.get_by_label("Canvas width")).to_be_focused()
    editor_page.save_screenshot("import_options")
    editor_page.press_keys("Enter")
    expect(editor_page.labels).to_have_text(["a red circle", "a blue sqare"])
    editor_page.save_screenshot("import_result")

    editor_page.labels.last.click()
    editor_page.enter_phrase("a blue square")
    editor_page.click_button("Move")
    editor_page.drag_mouse((0.7, 0.3), (0.7, 0.75))
    editor_page.press_keys("Control+Enter")
    backdrop = editor.locator(".lc-backdrop")
    expect(backdrop).to_be_visible(timeout=90000)
    editor_page.save_screenshot("import_sampled")
    detections = detect_shapes(download_saved_image(editor_page, server)).detections
    assert {detection.phrase: detection.box for detection in detections} == {
        "red circle": pytest.approx([20, 20, 120, 120], abs=16),
        "blue square": pytest.approx([130, 135, 230, 235], abs=16),
    }
    with page.expect_download() as download:
        editor_page.click_button("Save")
    assert read_layout(download.value.path().read_text()) == read_layout(editor_page.get_layout_value())

    backdrop_url = backdrop.get_attribute("src")
    editor_page.load_workflow(read_workflow_file(TOY_TEMPLATE))
    editor_page.pan_to_editor()
    expect(backdrop).to_be_hidden()
    editor_page.execute_command("Workspace.PreviousOpenedWorkflow")
    editor_page.pan_to_editor()
    expect(backdrop).to_be_visible()
    expect(backdrop).to_have_attribute("src", backdrop_url)


def test_drop_imports_each_format_and_requests_missing_options(editor_page):
    editor_page.build_editor(DOG)
    options_by_file = {
        "scene.csv": {},
        "scene_coco.json": {},
        "scene_labelme.json": {},
        "scene_llm.txt": {},
        "scene_yolo.txt": {"List the classes": (DATA / "scene_yolo_names.txt").read_text()},
        "scene_florence.json": {"Canvas width": "768", "Canvas height": "512"},
    }
    expected_boxes = [pytest.approx(region["box"], abs=0.002) for region in SCENE_REGIONS]
    for file_name, options in options_by_file.items():
        editor_page.drop_file(DATA / file_name)
        for label, value in options.items():
            editor_page.editor.get_by_label(label).fill(value)
        if options:
            editor_page.click_button("Read")
        expect(get_import_message(editor_page)).to_contain_text(f"Imported {len(SCENE_REGIONS)} regions")
        assert [region["box"] for region in editor_page.regions] == expected_boxes
        editor_page.press_keys("Escape", "Control+z")
        assert editor_page.regions == [DOG], file_name


def test_import_dialog_requests_and_applies_units(editor_page):
    editor_page.build_editor()
    editor_page.click_button("Move")
    editor_page.paste_text("phrase,x0,y0,x1,y1\ndog,0,0,1,1\ncat,20,30,60,80")
    editor_page.click_button("Read")
    editor_page.editor.get_by_label("Units").select_option(PERCENT)
    editor_page.click_button("Read")
    expect(editor_page.labels).to_have_text(["dog", "cat"])
    assert [region["box"] for region in editor_page.regions] == [[0, 0, 0.01, 0.01], [0.2, 0.3, 0.6, 0.8]]


def test_paste_reports_errors_selects_an_image_and_appends_regions(editor_page):
    labels = editor_page.labels
    editor_page.build_editor(DOG)
    editor_page.click_button("Move")
    with expect_import_response(editor_page) as response:
        editor_page.paste_text('[{"label": "<b>cat</b>", "x": "left", "y": 0, "width": 0.5, "height": 0.5}')
    expect(get_import_message(editor_page)).to_have_text(f"Import failed: {response.value.json()['error']}")
    expect(get_import_message(editor_page)).to_have_attribute("data-code", "unclosed_bracket")
    assert editor_page.regions == [DOG]
    editor_page.paste_text("file,phrase,x0,y0,x1,y1\na.png,<b>cat</b>,0,0,0.5,0.5\nb.png,hen,0.5,0.5,1,1")
    expect(labels).to_have_text(["<b>cat</b>"])
    editor_page.editor.get_by_label("Image index").press("ArrowUp")
    expect(labels).to_have_text(["hen"])
    editor_page.click_button("Keep the earlier regions too")
    editor_page.press_keys("Enter")
    assert [region["phrase"] for region in editor_page.regions] == ["dog", "hen"]
    expect(editor_page.editor.get_by_label("Layout canvas")).to_be_focused()

    editor_page.set_widgets(layout="phrase,x0,y0,x1,y1\nowl,0,0,256,128")
    expect(labels).to_have_text(["owl"])
    labels.click()
    editor_page.enter_phrase("lark")
    assert editor_page.regions == [{"phrase": "lark", "box": [0, 0, 0.5, 0.25]}]


def test_edits_to_uploaded_import_survive_a_change_of_start_from(editor_page, tmp_path):
    page, labels, path = editor_page.page, editor_page.labels, tmp_path / "uploaded.csv"
    table = f"phrase,x0,y0,x1,y1\ndog,0.1,0.1,0.3,0.3\ncat,{1 / 3},0.5,0.9,0.9\nfly,0.7,0.1,0.8,0.2\n"
    path.write_text(table)
    editor_page.set_renderer("classic")  # The upload button is located by its position on the graph's canvas.
    editor_page.build_workflow((IMPORT, {"text": "old"}), (EDITOR, {}), (EXPORT, {}))
    import_node = find_node(IMPORT)
    editor_page.pan_to_node(import_node)
    button = f"{import_node}.widgets.at(-1)"
    assert page.evaluate(f"{button}.name") == "choose file to upload"
    x, y = page.evaluate(
        f"app.canvasPosToClientPos([{import_node}.pos[0] + 99, {import_node}.pos[1] + {button}.y + 9])"
    )
    with page.expect_file_chooser() as file_chooser:
        page.mouse.click(x, y)
    file_chooser.value.set_files(path)
    page.wait_for_function(f"{import_node}.widgets.some(({{ value }}) => value?.startsWith?.('uploaded'))")
    editor_page.pan_to_editor()
    status_bar, status = editor_page.editor.locator(".lc-source-status"), editor_page.editor.get_by_role("status")
    expect(status_bar).to_have_attribute("data-state", "unknown")
    editor_page.click_button("Fetch")
    expect(status).to_have_text("start_from has 3 regions.")

    labels.first.click()
    editor_page.enter_phrase("wolf")
    editor_page.select_row(-1)
    editor_page.press_keys("Delete")
    expect(status).to_have_text("start_from has 3 regions. Your changes are applied to it.")
    cat = {"phrase": "cat", "box": [1 / 3, 0.5, 0.9, 0.9]}
    assert run_and_export_regions(editor_page) == [{"phrase": "wolf", "box": [0.1, 0.1, 0.3, 0.3]}, cat]

    editor_page.set_widgets(file="(use the text)", text=table.replace("dog,0.1", "dog,0.2") + "hen,0,0.6,0.2,0.9")
    expect(status_bar).to_have_attribute("data-state", "stale")
    wolf, hen = {"phrase": "wolf", "box": [0.2, 0.1, 0.3, 0.3]}, {"phrase": "hen", "box": [0, 0.6, 0.2, 0.9]}
    assert run_and_export_regions(editor_page) == [wolf, cat, hen]
    expect(status).to_have_text("start_from has changed. Your changes are applied to it.")
    expect(labels).to_have_text(["wolf", "cat", "hen"])
    editor_page.save_screenshot("source_changed")
    editor_page.click_button("Discard changes")
    expect(labels).to_have_text(["dog", "cat", "fly", "hen"])
    editor_page.press_keys("Control+z")
    expect(labels).to_have_text(["wolf", "cat", "hen"])
    labels.last.click()
    editor_page.enter_phrase("duck")
    expect(status).to_have_text("start_from has 4 regions. Your changes are applied to it.")
    assert run_and_export_regions(editor_page) == editor_page.regions == [wolf, cat, hen | {"phrase": "duck"}]


def test_caption_lettering_and_ids_survive_import_edit_and_download(editor_page):
    page, caption_field = editor_page.page, editor_page.caption_field
    sign = {"id": "1", "phrase": "sign", "prompt": "a wooden sign", "text": "FRESH\nBREAD", "box": [0.6, 0.1, 0.9, 0.3]}
    editor_page.build_editor(DOG | {"id": "1"})
    caption_field.fill("a dog")
    editor_page.click_button("Move")
    editor_page.paste_text(serialize_layout(sign, caption="a bakery"))
    expect(caption_field).to_have_value("a bakery")
    expect(get_import_message(editor_page)).to_contain_text('"a bakery". Layout Text Encode')
    assert editor_page.regions == [sign]
    editor_page.save_screenshot("import_caption")
    editor_page.click_button("Keep the earlier regions too")
    expect(caption_field).to_have_value("a dog, a bakery")
    assert [region.get("id") for region in editor_page.regions] == ["1", None]
    editor_page.press_keys("Control+z")
    editor_page.select_row(0)
    expect(editor_page.editor.get_by_label("Region's lettering")).to_have_value(sign["text"])
    editor_page.press_keys("Control+d")
    editor_page.save_screenshot("lettering")
    with page.expect_download() as download:
        editor_page.click_button("Save")
    layout = read_layout(download.value.path().read_text()).layout
    assert layout.caption == "a bakery"
    assert [region.text for region in layout] == [sign["text"]] * 2
    assert layout[0].id == "1" and RANDOM_ID.fullmatch(layout[1].id)


def test_caption_and_edit_follow_start_from(editor_page):
    editor_node, caption_field = "app.graph.getNodeById(2)", editor_page.caption_field
    cat = {"id": "b", "phrase": "cat", "box": [0.6, 0.6, 0.9, 0.9]}
    wolf = {"id": "a", "phrase": "wolf", "box": [0.1, 0.6, 0.3, 0.9]}

    def set_source(region, caption):
        editor_page.set_widget(EDITOR, "layout", serialize_layout(region, cat, caption=caption))

    editor_page.build_workflow((EDITOR, {}), (EDITOR, {}), (EXPORT, {}))
    set_source(DOG | {"id": "a"}, "dawn")
    editor_page.pan_to_editor(editor_node)
    expect(caption_field).to_have_value("dawn")
    editor_page.select_row(0)
    editor_page.editor.get_by_label("Region's lettering").fill("WOOF")
    set_source(wolf, "dusk")
    expect(caption_field).to_have_value("dusk")
    expect(editor_page.labels).to_have_text(["wolf", "cat"])
    caption_field.fill("noon")
    set_source(wolf, "night")
    expect(editor_page.editor.locator(".lc-source-status")).to_have_attribute("data-state", "changed")
    exported = json.loads(editor_page.run_workflow()["3"]["text"][0])
    assert exported == {"version": 3, "caption": "noon", "regions": [wolf | {"text": "WOOF"}, cat]}
    editor_page.click_button("Discard changes")
    expect(caption_field).to_have_value("night")
    editor_page.page.evaluate("app.graph.getNodeById(1).disconnectOutput(0)")
    editor_page.wait_for_render()
    assert json.loads(editor_page.get_layout_value(editor_node))["caption"] == "night"


def test_backdrop_shows_preview_image_for_editor_in_subgraph(editor_page):
    editor_page.build_workflow((EDITOR, {}), ("LayoutControlPreview", {"width": 64}), ("PreviewImage", {}))
    editor_page.convert_to_subgraph(EDITOR)
    editor_page.pan_to_editor()
    editor_page.run_workflow()
    expect(editor_page.editor.locator(".lc-backdrop")).to_have_js_property("naturalWidth", 64)
    editor_page.execute_command("Comfy.Graph.ExitSubgraph")


def test_edit_template_moves_an_object_and_preserves_other_pixels(editor_page, server):
    input_image = Image.new("RGB", (320, 256), "white")
    ImageDraw.Draw(input_image).ellipse((16, 26, 106, 116), "#e62828")
    ImageDraw.Draw(input_image).rectangle((208, 16, 298, 106), "#2846e6")
    input_image.save(server.base_directory / "input" / "photo.png")
    before_node = "app.graph.nodes.find((node) => node.title === 'Before')"
    after_node = "app.graph.nodes.find((node) => node.title === 'After')"
    backdrop = editor_page.editor.locator(".lc-backdrop")
    editor_page.open_as_template(read_workflow_file("move_object"))
    editor_page.set_widgets(**TOY_INPUTS, steps=8, image="photo.png", text="", layout=serialize_layout())
    editor_page.page.evaluate("app.canvas.selectItems(app.graph.nodes.filter((node) => node.mode === 4))")
    editor_page.press_graph_shortcut("Control+b")

    editor_page.pan_to_editor(before_node)
    expect(backdrop).to_be_visible()
    editor_page.click_button("Take its size")
    editor_page.wait_for_render()
    for phrase, *corners in (("red circle", (0.04, 0.08), (0.35, 0.47)), ("blue square", (0.63, 0.04), (0.95, 0.44))):
        editor_page.drag_mouse(*corners)
        editor_page.enter_phrase(phrase)
    editor_page.pan_to_editor(after_node)
    expect(editor_page.labels).to_have_text(["red circle", "blue square"])
    editor_page.click_button("Move")
    editor_page.drag_mouse((0.8, 0.25), (0.8, 0.75))
    moved_region = json.loads(editor_page.get_layout_value(after_node))["regions"][1]
    assert moved_region["box"] == approx_coordinates(0.63, 0.54, 0.95, 0.94)
    editor_page.run_workflow()
    expect(backdrop).to_be_visible()
    editor_page.save_screenshot("edit_loaded")

    output_image = download_saved_image(editor_page, server)
    assert np.array_equal(output_image[:, :180], np.asarray(input_image)[:, :180])
    (square,) = (detection for detection in detect_shapes(output_image).detections if detection.phrase == "blue square")
    assert square.box == pytest.approx([202, 138, 304, 241], abs=16)


def test_disconnecting_start_from_writes_displayed_regions_in_one_undo_step(editor_page):
    page, source_node, editor_node = editor_page.page, "app.graph.getNodeById(1)", "app.graph.getNodeById(2)"
    cat, hen = {"phrase": "cat", "box": [0.6, 0.6, 0.9, 0.9]}, {"phrase": "hen", "box": [0, 0.7, 0.2, 0.9]}
    wolf, moved_cat = DOG | {"phrase": "wolf"}, cat | {"box": [0.6, 0.1, 0.9, 0.4]}
    edited_value = json.dumps({"version": 2, "regions": [wolf, cat], "extra": {"start_from": [DOG, cat]}})
    editor_page.build_workflow(
        (EDITOR, {"layout": serialize_layout(DOG, moved_cat, hen)}), (EDITOR, {"layout": edited_value})
    )
    editor_page.pan_to_editor(editor_node)
    expect(editor_page.labels).to_have_text(["wolf", "cat", "hen"])
    # Mute the source, then enable it again.
    for mode in (2, 0):
        page.evaluate(f"{source_node}.mode = {mode}")
        editor_page.wait_for_render()
    expect(editor_page.labels).to_have_count(3)
    assert editor_page.get_layout_value(editor_node) == edited_value
    expect(editor_page.editor.locator(".lc-source-status")).to_have_attribute("data-state", "changed")

    page.evaluate(f"{source_node}.disconnectOutput(0)")
    editor_page.wait_for_render()
    disconnected_value = editor_page.get_layout_value(editor_node)
    assert json.loads(disconnected_value)["regions"] == [wolf, moved_cat, hen]
    editor_page.execute_command("Comfy.Undo")
    assert editor_page.get_layout_value(editor_node) == edited_value
    assert page.evaluate(f"{source_node}.isOutputConnected(0)")
    editor_page.execute_command("Comfy.Redo")
    assert editor_page.get_layout_value(editor_node) == disconnected_value


def test_undoing_a_start_from_link_does_not_write_source_regions(editor_page):
    editor_node = "app.graph.getNodeById(3)"
    editor_page.build_workflow((EDITOR, {"layout": serialize_layout(DOG)}), ("EmptyImage", {}), (EDITOR, {}))
    editor_page.page.evaluate(
        f"""() => {{
          app.graph.getNodeById(1).connect(0, {editor_node}, "start_from");
          {CHANGE_TRACKER}.captureCanvasState();
        }}"""
    )
    editor_page.pan_to_editor(editor_node)
    expect(editor_page.labels).to_have_text(["dog"])
    editor_page.execute_command("Comfy.Undo")
    assert json.loads(editor_page.get_layout_value(editor_node))["regions"] == []


def test_disabled_region_restores_its_strength_in_another_workflow(editor_page):
    checkbox = editor_page.editor.get_by_label("On", exact=True)
    editor_page.build_editor(DOG | {"strength": 2.5})
    checkbox.click()
    expect(editor_page.editor.locator(".lc-unused-keys")).to_be_hidden()
    editor_page.build_editor(*editor_page.regions)
    checkbox.click()
    assert editor_page.regions == [DOG | {"strength": 2.5}]


def test_import_shows_clipping_warning_and_default_canvas_size_is_replaceable(editor_page):
    message, width_field = get_import_message(editor_page), editor_page.editor.get_by_label("Canvas width")
    table = "phrase,x0,y0,x1,y1\nhen,0,0,256,99\ncat,160,160,310,310"
    editor_page.build_editor(DOG)
    editor_page.set_widgets(width=256, height=256)
    editor_page.click_button("Move")
    editor_page.paste_text(table)
    expect(width_field).to_be_focused()
    with expect_import_response(editor_page) as response:
        editor_page.press_keys("Enter")
    # The clipped region is on line 3.
    (warning,) = response.value.json()["warnings"]
    assert "3" in warning
    expect(message).to_contain_text(warning)
    editor_page.press_keys("Escape")
    editor_page.click_button("Move")
    editor_page.paste_text(table)
    expect(width_field).to_be_focused()
    with expect_import_response(editor_page) as response:
        editor_page.press_keys(*"512", "Tab", *"512", "Enter")
    expect(width_field).to_have_value("512")
    expect(message).to_have_text(f"Imported 2 regions ({response.value.json()['format']}).")


def test_multi_image_import_shows_image_count_name_and_size(editor_page):
    message = get_import_message(editor_page)
    editor_page.build_editor(DOG)
    images = [
        {"id": index, "file_name": f"<b>{index}.jpg", "width": width, "height": height}
        for index, (width, height) in enumerate([(640, 480), (300, 300), (64, 64)])
    ]
    boxes = [{"id": index, "image_id": index, "category_id": 1, "bbox": [10, 10, 40, 40]} for index in range(3)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    editor_page.click_button("Move")
    editor_page.paste_text(json.dumps(coco))
    expect(message).to_contain_text("from the image <b>0.jpg, 640 x 480.")
    expect(message).to_have_attribute("data-code", "aspect_ratio_mismatch")
    expect(message).to_contain_text("512 x 512")
    editor_page.editor.get_by_label("Image index (0 to 2)").press("ArrowUp")
    expect(message).to_contain_text("from the image <b>1.jpg, 300 x 300.")
    expect(message).to_have_attribute("data-code", "")


def test_ctrl_enter_submits_class_names_and_errors_name_no_node_input(editor_page):
    page = editor_page.page
    editor_page.build_editor(DOG)
    page.evaluate("() => { window.queueCount = 0; app.api.addEventListener('promptQueueing', () => queueCount++); }")
    editor_page.click_button("Move")
    editor_page.paste_text("1 0.5 0.5 0.2 0.2")
    class_names_field = editor_page.editor.get_by_label("List the classes")
    class_names_field.fill("cat")
    with expect_import_response(editor_page) as response:
        editor_page.press_keys("Control+Enter")
    reply = response.value.json()
    assert (reply["code"], reply["fields"]["class_id"]) == ("unnamed_class_id", 1)
    assert "class_names" not in reply["error"]
    expect(get_import_message(editor_page)).to_contain_text(reply["error"])
    class_names_field.fill("cat\nhen")
    editor_page.press_keys("Control+Enter")
    expect(editor_page.labels).to_have_text(["hen"])
    assert page.evaluate("queueCount") == 0
