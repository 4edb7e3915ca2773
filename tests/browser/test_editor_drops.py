"""Images, annotation files and workflows that are dropped on the editor."""

import json

import pytest
from helpers.editor_page import (
    ACTIVE_WORKFLOW,
    EDITOR,
    EDITOR_NODE,
    IMPORT,
    create_prompt,
    find_node,
    find_widget,
)
from helpers.layouts import DATA
from PIL import ExifTags, Image, PngImagePlugin
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.5, 0.5]}
ALT_MODIFIER = 1
SCENE_PHRASES = ["dog", "teddy bear", "kite"]


@pytest.fixture
def save_image(tmp_path):
    def save(name, size=(768, 512), **options):
        Image.new("RGB", size, "seagreen").save(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def save_text(tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def create_coco(*file_names, width=768, height=512):
    """Image `index` has one object, "class `index`", in its top left quarter."""
    entries = list(enumerate(file_names))
    bbox = [0, 0, width / 2, height / 2]
    return json.dumps(
        {
            "images": [{"id": index, "file_name": name, "width": width, "height": height} for index, name in entries],
            "annotations": [{"image_id": index, "category_id": index, "bbox": bbox} for index, _ in entries],
            "categories": [{"id": index, "name": f"class {index}"} for index, _ in entries],
        }
    )


def drop_data(page, position, files=(), items=(), modifiers=0):
    """The arguments are those of the DevTools protocol's `Input.dispatchDragEvent`."""
    devtools = page.context.new_cdp_session(page)
    data = {"items": list(items), "files": list(files), "dragOperationsMask": 1}
    parameters = {"x": position[0], "y": position[1], "data": data, "modifiers": modifiers}
    for event_type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": event_type, **parameters})


def get_message(editor_page):
    return editor_page.editor.locator(".lc-import-dialog").get_by_role("alert")


def get_canvas_size(editor_page):
    return [editor_page.page.evaluate(f"{find_widget(EDITOR_NODE, name)}.value") for name in ("width", "height")]


def expect_backdrop_width(editor_page, width):
    expect(editor_page.editor.locator(".lc-backdrop")).to_have_js_property("naturalWidth", width)
    expect(editor_page.editor.locator(".lc-backdrop")).to_be_visible()


def test_dropped_image_is_the_backdrop_after_undo_and_reopening(editor_page, renderer, save_image):
    page = editor_page.page
    editor_page.build_editor()
    editor_page.drop_file(save_image("my..photo [1].jpg"))
    expect(get_message(editor_page)).to_contain_text("624 x 416")
    expect_backdrop_width(editor_page, 768)
    assert (get_canvas_size(editor_page), page.evaluate("app.graph.nodes.length")) == ([624, 416], 2)
    editor_page.save_screenshot("dropped_image")

    editor_page.drag_mouse((0.1, 0.1), (0.4, 0.3))
    editor_page.enter_phrase("dog")
    editor_page.wait_for_undo_step()
    editor_page.drop_file(save_image("my..photo [1].jpg", (200, 400)))
    expect_backdrop_width(editor_page, 200)
    assert get_canvas_size(editor_page) == [624, 416]
    editor_page.execute_command("Comfy.Undo")
    editor_page.pan_to_editor()
    expect_backdrop_width(editor_page, 768)

    editor_page.load_workflow(page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))"))
    editor_page.pan_to_editor()
    expect_backdrop_width(editor_page, 768)
    editor_page.click_button("Take its size")
    assert get_canvas_size(editor_page) == [768, 512]


def test_image_selects_its_entry_in_a_coco_file(editor_page, renderer, save_image, save_text):
    coco = save_text("instances.json", create_coco("a.jpg", "train\\Park.JPG", "c.jpg"))
    editor_page.build_editor(DOG)
    editor_page.drop_file(save_image("park.jpg"), coco)
    expect(editor_page.labels).to_have_text(["class 1"])
    expect_backdrop_width(editor_page, 768)
    expect(editor_page.editor.get_by_label("Image index")).to_have_value("1")
    assert (editor_page.regions[0]["box"], get_canvas_size(editor_page)) == ([0, 0, 0.5, 0.5], [624, 416])
    editor_page.save_screenshot("dropped_coco")

    editor_page.drop_file(coco, save_image("renamed.jpg"))
    expect(get_message(editor_page)).to_have_attribute("data-code", "backdrop_entry_ambiguous")
    editor_page.editor.get_by_label("Image index").fill("2")
    editor_page.press_keys("Enter")
    expect(editor_page.labels).to_have_text(["class 2"])
    expect(get_message(editor_page)).to_contain_text("'renamed.jpg'")


def test_image_gives_its_size_and_orientation_to_the_annotations(editor_page, save_image, save_text):
    editor_page.build_editor()
    editor_page.drop_file(save_image("park.png"), save_text("park.csv", "phrase,x0,y0,x1,y1\nowl,192,128,384,512"))
    expect(editor_page.labels).to_have_text(["owl"])
    assert editor_page.regions[0]["box"] == [0.25, 0.25, 0.5, 1]

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # The stored image is displayed rotated 90 degrees clockwise.
    editor_page.drop_file(save_image("phone.jpg", exif=exif), save_text("phone.json", create_coco("phone.jpg")))
    expect(editor_page.labels).to_have_text(["class 0"])
    expect_backdrop_width(editor_page, 512)
    assert (editor_page.regions[0]["box"], get_canvas_size(editor_page)) == ([0.5, 0, 1, 0.5], [416, 624])


def test_yolo_labels_use_a_class_list_from_the_same_or_a_later_drop(editor_page, save_image, save_text):
    labels = save_text("labels.txt", (DATA / "scene_yolo.txt").read_text())
    classes = save_text("classes.txt", "\n".join(SCENE_PHRASES))
    editor_page.build_editor()
    editor_page.drop_file(classes)
    expect(get_message(editor_page)).to_have_attribute("data-code", "class_list_alone")
    editor_page.drop_file(classes, labels)
    expect(editor_page.labels).to_have_text(SCENE_PHRASES)
    editor_page.drop_file(labels, save_text("pets.yaml", "names: [cat, no, hen]"), save_image("labels.jpg"))
    expect(editor_page.labels).to_have_text(["cat", "no", "hen"])
    editor_page.drop_file(labels)
    expect(editor_page.editor.get_by_label("List the classes")).to_be_visible()
    editor_page.drop_file(classes)
    expect(editor_page.labels).to_have_text(SCENE_PHRASES)


def test_unusable_drop_is_reported_and_changes_nothing(editor_page, save_image, save_text):
    editor_page.build_editor(DOG)
    files_by_code = {
        "multiple_files": [save_image("a.png"), save_image("b.png"), DATA / "scene_coco.json"],
        "unreadable_image": [save_text("truncated.png", "PNG")],
    }
    for code, files in files_by_code.items():
        editor_page.drop_file(*files)
        expect(get_message(editor_page)).to_have_attribute("data-code", code)
    assert editor_page.regions == [DOG]
    assert editor_page.page.evaluate(f"[app.graph.nodes.length, {EDITOR_NODE}.properties.backdrop]") == [2, None]


def test_dropped_workflow_opens_in_comfyui(editor_page, renderer, save_image, save_text):
    page = editor_page.page
    editor_page.build_workflow(("EmptyImage", {}))
    workflow = page.evaluate("JSON.stringify(app.graph.serialize())")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("workflow", workflow)
    generated_image = save_image(f"generated_{renderer}.png", pnginfo=metadata)
    prompt = json.dumps(create_prompt(("EmptyImage", {"width": 64})))
    for path in (
        save_text(f"saved_{renderer}.json", workflow),
        save_text(f"api_{renderer}.json", prompt),
        generated_image,
    ):
        editor_page.build_editor(DOG)
        editor_page.drop_file(path)
        page.wait_for_function(f"(name) => {ACTIVE_WORKFLOW}.filename === name", arg=path.stem, timeout=10000)
        page.wait_for_function("app.graph.nodes.map(({ type }) => type).join() === 'EmptyImage'", timeout=10000)
        editor_page.close_inactive_workflows()

    editor_page.build_editor(DOG)
    with page.expect_file_chooser() as file_chooser:
        editor_page.click_button("Open")
    file_chooser.value.set_files(generated_image)
    expect_backdrop_width(editor_page, 768)
    files = [str(save_image("small.png", (64, 64), pnginfo=metadata))]
    drop_data(page, editor_page.to_page_points((0.5, 0.2))[0], files=files, modifiers=ALT_MODIFIER)
    expect_backdrop_width(editor_page, 64)


def test_asset_link_and_pasted_image_become_the_backdrop(editor_page, server):
    page = editor_page.page
    Image.new("RGB", (96, 96)).save(server.base_directory / "input" / "asset.png")
    url = f"{server.address}/api/view?filename=asset.png&type=input"
    editor_page.build_editor(DOG)
    drop_data(page, editor_page.to_page_points((0.5, 0.2))[0], items=[{"mimeType": "text/uri-list", "data": url}])
    expect_backdrop_width(editor_page, 96)
    page.evaluate(
        """async () => {
          const canvas = new OffscreenCanvas(48, 48);
          canvas.getContext("2d");
          await navigator.clipboard.write([new ClipboardItem({ "image/png": await canvas.convertToBlob() })]);
        }"""
    )
    editor_page.press_keys("Control+v")
    expect_backdrop_width(editor_page, 48)
    assert page.evaluate("app.graph.nodes.length") == 2


def test_import_node_takes_dropped_labels_with_their_class_list(editor_page, renderer, save_text):
    page, node = editor_page.page, find_node(IMPORT)
    editor_page.build_workflow((IMPORT, {}), (EDITOR, {}))
    editor_page.pan_to_node(node)
    files = [save_text("classes.txt", "\n".join(SCENE_PHRASES)), DATA / "scene_yolo.txt"]
    position = page.evaluate(f"app.canvasPosToClientPos([{node}.pos[0] + 60, {node}.pos[1] + 12])")
    drop_data(page, position, files=list(map(str, files)))
    page.wait_for_function(f"{find_widget(node, 'file')}.value === 'scene_yolo.txt'", timeout=10000)
    editor_page.pan_to_editor()
    editor_page.click_button("Fetch")
    expect(editor_page.labels).to_have_text(SCENE_PHRASES)
