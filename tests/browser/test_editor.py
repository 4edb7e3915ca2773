"""Drawing, typing and serialization in the editor."""

import json

import pytest
from helpers.editor_page import EDITOR, EDITOR_NODE, EXPORT, approx_coordinates, is_post_to
from layout_control.layout.formats import read_layout
from playwright.sync_api import expect

from docs.queue_layouts import wait_for_outputs

pytestmark = pytest.mark.browser

DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.5, 0.5]}
GIRL = {"phrase": "girl", "box": [0.1, 0.1, 0.5, 0.9]}


def test_editor_moves_resizes_duplicates_and_undoes(editor_page, renderer):
    editor_page.build_editor(DOG, version=1)
    node_count = editor_page.page.evaluate("app.graph.nodes.length")
    editor_page.click_button("Move")
    editor_page.drag_mouse((0.3, 0.3), (0.4, 0.5))
    assert editor_page.regions[0]["box"] == approx_coordinates(0.3, 0.4, 0.6, 0.7)
    editor_page.drag_mouse((0.6, 0.7), (0.8, 0.9))
    editor_page.press_keys("Shift+ArrowLeft")
    assert editor_page.regions[0]["box"] == approx_coordinates(0.25, 0.4, 0.75, 0.9)
    editor_page.editor.get_by_label("Strength").fill("0.5")
    editor_page.press_keys("Enter", "Control+d")
    assert [region["strength"] for region in editor_page.regions] == [0.5, 0.5]
    editor_page.press_keys("Delete", "Delete", "Control+z")
    assert len(editor_page.regions) == 2
    editor_page.press_keys("Control+Shift+z")
    editor_page.wait_for_render()
    assert len(editor_page.regions) == 1 and editor_page.page.evaluate("app.graph.nodes.length") == node_count


@pytest.mark.parametrize("zoom", [0.5, 1.25])
def test_editor_draws_over_and_selects_under_a_region_at_any_zoom(editor_page, renderer, zoom):
    editor_page.build_editor({"phrase": "under", "box": [0.3, 0.3, 0.6, 0.6]}, version=1)
    editor_page.pan_to_editor(zoom=zoom)
    editor_page.click_button("Box")
    editor_page.drag_mouse((0.45, 0.45), (0.9, 0.8))
    editor_page.enter_phrase("over")
    assert editor_page.regions[1]["box"] == approx_coordinates(0.45, 0.45, 0.9, 0.8)
    editor_page.click_canvas(0.55, 0.55)
    editor_page.press_keys("Delete")
    assert [region["phrase"] for region in editor_page.regions] == ["over"]


def drag_with_touch(devtools, points):
    for event_type, (x, y) in zip(("touchStart", "touchMove", "touchMove"), points, strict=True):
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def drag_with_pen(devtools, points):
    event_types = ("mousePressed", "mouseMoved", "mouseMoved", "mouseReleased")
    for event_type, (x, y) in zip(event_types, [*points, points[-1]], strict=True):
        event = {"type": event_type, "x": x, "y": y, "button": "left", "buttons": 1, "pointerType": "pen"}
        devtools.send("Input.dispatchMouseEvent", event)


@pytest.mark.parametrize("drag_pointer", [drag_with_touch, drag_with_pen])
def test_editor_draws_with_touch_and_pen(editor_page, renderer, drag_pointer):
    editor_page.build_editor(version=1)
    devtools = editor_page.page.context.new_cdp_session(editor_page.page)
    drag_pointer(devtools, editor_page.to_page_points((0.2, 0.3), (0.5, 0.5), (0.7, 0.8)))
    editor_page.enter_phrase("cat")
    assert editor_page.regions == [{"phrase": "cat", "box": approx_coordinates(0.2, 0.3, 0.7, 0.8)}]


def test_overlay_enlarges_canvas_in_light_theme_and_renders_html_as_text(editor_page, renderer):
    page, canvas = editor_page.page, editor_page.editor.locator(".lc-canvas")
    html = '<img src=x onerror="window.wasInjected=1">'
    mask = {"size": [4, 4], "counts": [10, 2, 2, 2]}
    editor_page.build_editor({"phrase": html, "box": [0.1, 0.1, 0.4, 0.4]}, {"phrase": "mask", "mask": mask}, version=1)
    editor_page.set_setting("Comfy.ColorPalette", "light")
    inline_width = canvas.bounding_box()["width"]
    editor_page.click_button("Enlarge")
    assert canvas.bounding_box()["height"] > 0.8 * page.viewport_size["height"] > inline_width
    editor_page.click_button("Box")
    editor_page.drag_mouse((0.1, 0.6), (0.4, 0.9))
    editor_page.enter_phrase("café 猫")
    editor_page.save_screenshot("overlay_light")
    editor_page.click_button("Close")
    editor_page.set_setting("Comfy.ColorPalette", "dark")
    expect(page.locator(".lc-container .lc-label")).to_have_text([html, "mask", "café 猫"])
    assert editor_page.regions[1]["mask"] == mask and page.evaluate("window.wasInjected") is None


def test_overlay_closes_when_another_workflow_opens(editor_page, renderer):
    overlay = editor_page.page.locator(".lc-overlay")
    editor_page.build_editor(version=1)
    editor_page.click_button("Enlarge")
    expect(overlay).to_be_visible()
    editor_page.build_workflow((EDITOR, {}))
    expect(overlay).to_have_count(0)


def test_copied_node_is_independent_and_unsupported_value_is_preserved(editor_page, renderer):
    page, future_value = editor_page.page, '{"version": 4, "regions": []}'
    editor_page.build_editor(DOG, version=1)
    page.evaluate(f"() => {{ app.canvas.copyToClipboard([{EDITOR_NODE}]); app.canvas.pasteFromClipboard(); }}")
    editor_page.set_widget(EDITOR, "layout", future_value)
    nodes = editor_page.api_prompt.values()
    original, copy = [node["inputs"]["layout"] for node in nodes if node["class_type"] == EDITOR]
    assert original == future_value and json.loads(copy)["regions"][0]["phrase"] == "dog"
    expect(page.locator(".lc-hint[data-code=invalid_layout_value]")).to_contain_text(["4"])
    expect(editor_page.caption_field).to_be_disabled()


def test_drag_recreates_only_the_dragged_region_element(editor_page, renderer):
    corners = [(index % 10 / 10, index // 10 / 10) for index in range(100)]
    editor_page.build_editor(*({"phrase": "it", "box": [x, y, x + 0.09, y + 0.09]} for x, y in corners), version=1)
    editor_page.click_button("Move")
    editor_page.page.evaluate("document.querySelectorAll('.lc-region').forEach((region) => (region.dataset.old = 1))")
    editor_page.drag_mouse((0.07, 0.92), (0.17, 0.92), modifier="Control")
    assert editor_page.regions[90]["box"] == approx_coordinates(0.1, 0.9, 0.19, 0.99)
    expect(editor_page.page.locator(".lc-region[data-old]")).to_have_count(99)


def test_prompt_field_keys_do_not_reach_the_graph(editor_page, renderer):
    page, field = editor_page.page, editor_page.editor.get_by_label("Region's prompt")

    def get_prompts():
        return [region.get("prompt") for region in editor_page.regions]

    def get_graph_state():
        return page.evaluate("app.graph.nodes.map((node) => [node.id, node.mode, node.flags, ...node.pos])")

    editor_page.build_editor(GIRL, {"phrase": "dog", "box": [0.6, 0.5, 0.9, 0.9]}, version=1)
    expect(field).to_be_hidden()
    page.evaluate(f"app.canvas.select({EDITOR_NODE})")
    editor_page.click_canvas(0.3, 0.5)
    field.click()
    initial_graph_state = get_graph_state()
    page.evaluate("() => { window.bubbledKeys = []; window.onkeydown = ({ key }) => void bubbledKeys.push(key); }")
    page.keyboard.type(" a girl, (red hair:1.2).\nwarm <b>pq")
    editor_page.press_keys("Backspace", "Delete", "ArrowLeft", "End", "Control+b", "Control+m", "Control+d", "Alt+c")
    assert page.evaluate("bubbledKeys") == [] and get_graph_state() == initial_graph_state
    typed_text = field.input_value()
    assert typed_text == " a girl, (red hair:1.2).\nwarm <b>p"
    editor_page.save_screenshot("region_prompt")

    page.locator(".lc-phrase").last.click()
    assert get_prompts() == [typed_text, None]
    expect(field).to_have_value("")
    field.fill("pug")
    editor_page.press_keys("Control+ArrowUp", "Escape")
    assert get_prompts() == [typed_text, "(pug:1.05)"]
    editor_page.press_keys("Control+z")
    assert get_prompts() == [typed_text, None]
    editor_page.click_button("Enlarge")
    editor_page.select_row(0)
    editor_page.save_screenshot("region_prompt_overlay")
    field.fill(" \n")
    editor_page.click_button("Close")
    assert editor_page.regions[0] == GIRL


@pytest.mark.parametrize("trigger", ["shortcut", "button"])
def test_run_includes_text_of_the_focused_prompt_field(editor_page, renderer, server, trigger):
    page = editor_page.page
    editor_page.build_editor(GIRL)
    editor_page.click_canvas(0.3, 0.5)
    page.get_by_label("Region's prompt").fill("smiling")
    with page.expect_response(is_post_to("/prompt")) as response:
        if trigger == "shortcut":
            editor_page.press_keys("Control+Enter")
        else:
            page.get_by_test_id("queue-button").click()
    (exported_text,) = wait_for_outputs(server.address, response.value.json()["prompt_id"])["2"]["text"]
    assert read_layout(exported_text)[0][0].prompt == "smiling"


def test_edit_writes_version_3_and_preserves_every_key(editor_page, renderer):
    def move_first_region(document):
        editor_page.set_widgets(layout=json.dumps(document))
        editor_page.select_row(0)
        assert editor_page.get_layout_value() == json.dumps(document)
        editor_page.press_keys("Shift+ArrowRight")
        value = editor_page.get_layout_value()
        assert read_layout(value)[0][0].shape.strokes[0].points == ((0.55, 0.5),)
        return json.loads(value)

    editor_page.build_editor(version=1)
    stroke, moved_stroke = ({"points": [[x, 0.5]], "width": 0.1} for x in (0.5, 0.55))
    region = {"phrase": "a", "prompt": "b\nc", "depth": 0, "strength": 0.5, "extra": [1]}
    assert move_first_region({"version": 2, "extra": "custom", "regions": [region | {"strokes": [stroke]}]}) == (
        {"version": 3, "extra": "custom", "regions": [region | {"strokes": [moved_stroke]}]}
    )
    custom_keys = {"ID": 7, "depth": "far"}
    version_1_region = {"Phrase": "a", **custom_keys, "strokes": [stroke | {"pen": 1}]}
    assert move_first_region({"version": 1, "author": "me", "regions": [version_1_region]}) == {
        "version": 3,
        "extra": {"author": "me"},
        "regions": [{"phrase": "a", "extra": custom_keys, "strokes": [moved_stroke | {"extra": {"pen": 1}}]}],
    }
    expect(editor_page.editor.locator(".lc-unused-keys")).to_have_text(
        "Unused keys (preserved): author, ID, depth, pen"
    )


@pytest.mark.parametrize("saved_inputs", [{}, {"prompt": "a red kite", "depth": "2"}])
def test_box_node_saved_with_fewer_inputs_loads_with_empty_values(editor_page, renderer, saved_inputs):
    inputs = {"phrase": "kite", "x": 0.1, "y": 0.2, "width": 0.3, "height": 0.4, "strength": 0.5} | saved_inputs
    node = {"id": 1, "type": "LayoutControlBox", "pos": [500, 200], "size": [330, 178], "mode": 0}
    node["widgets_values"] = list(inputs.values())
    editor_page.load_workflow({"version": 0.4, "nodes": [node], "links": []})
    assert editor_page.api_prompt["1"]["inputs"] == {"prompt": "", "depth": "", "text": ""} | inputs
    editor_page.wait_for_render()
    editor_page.save_screenshot("box")


def test_editor_saved_without_start_from_keeps_its_links(editor_page):
    layout = '{"version": 1, "regions": []}'
    integer = {"id": 1, "type": "PrimitiveInt", "outputs": [{"name": "INT", "type": "INT", "links": [1]}]}
    width_input = {"name": "width", "type": "INT", "widget": {"name": "width"}, "link": 1}
    editor = {"id": 2, "type": EDITOR, "inputs": [{"name": "image", "type": "IMAGE"}, width_input]}
    editor["widgets_values"] = [512, 256, layout]
    nodes = [node | {"pos": [500 * node["id"], 200], "size": [460, 640], "mode": 0} for node in (integer, editor)]
    editor_page.load_workflow(
        {"version": 0.4, "nodes": nodes, "links": [[1, 1, 0, 2, 1, "INT"]], "last_node_id": 2, "last_link_id": 1}
    )
    assert editor_page.api_prompt["2"]["inputs"] == {"width": ["1", 0], "height": 256, "layout": layout}


def test_depth_input_accepts_a_float_link(editor_page, renderer):
    editor_page.build_workflow(
        ("PrimitiveFloat", {"value": 1.5}), ("LayoutControlBox", {"phrase": "dog"}), (EXPORT, {})
    )
    editor_page.page.evaluate("() => { const [depth, box] = app.graph.nodes; depth.connect(0, box, 'depth'); }")
    assert json.loads(editor_page.run_workflow()["3"]["text"][0])["regions"][0]["depth"] == 1.5
