"""The editor's tools, selection, clipboard, coordinate fields and enlarged view."""

import pytest
from helpers.editor_page import approx_coordinates
from layout_control.layout.formats import read_layout
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.4, 0.45]}
CAT = {"phrase": "cat", "box": [0.6, 0.3, 0.85, 0.6]}
FRAME = {"phrase": "frame", "strokes": [{"points": [[0.1, 0.1], [0.1, 0.9], [0.9, 0.9]], "width": 0.04}]}
RECORD_PASTE_EVENTS = """() => {
  const events = [];
  window.addEventListener("paste", (event) => events.push(event), { capture: true, once: true });
  return events;
}"""


def get_cursor(editor_page, point):
    position = editor_page.to_page_points(point)[0]
    editor_page.page.mouse.move(*position)
    return editor_page.page.evaluate("([x, y]) => getComputedStyle(document.elementFromPoint(x, y)).cursor", position)


def test_box_tool_draws_from_inside_and_from_the_corner_of_the_last_box(editor_page):
    editor_page.build_editor()
    boxes = [[0.1, 0.1, 0.9, 0.9], [0.3, 0.3, 0.6, 0.6], [0.6, 0.6, 0.8, 0.8]]
    for box in boxes:
        assert get_cursor(editor_page, box[:2]) == "crosshair"
        editor_page.drag_mouse(box[:2], box[2:])
        editor_page.enter_phrase("it")
    assert [region["box"] for region in editor_page.regions] == [approx_coordinates(*box) for box in boxes]


def test_editor_with_regions_starts_with_move_and_shows_how_to_draw(editor_page):
    page, editor = editor_page.page, editor_page.editor
    editor_page.build_editor(DOG)
    editor_page.drag_mouse((0.3, 0.3), (0.65, 0.3))
    assert editor_page.regions == [DOG | {"box": approx_coordinates(0.55, 0.2, 0.75, 0.45)}]
    start, end = editor_page.to_page_points((0.1, 0.6), (0.5, 0.9))
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end)
    expect(editor.locator(".lc-marquee")).to_contain_text("Box (B)")
    editor_page.save_screenshot("box_tool_hint")
    page.mouse.up()
    expect(editor.locator(".lc-tool-hint")).to_be_visible()
    editor_page.press_keys("Control+a", "Delete")
    expect(editor.get_by_role("button", name="Box")).to_have_attribute("aria-pressed", "true")


@pytest.mark.parametrize("is_enlarged", [False, True])
def test_middle_button_pan_does_not_paste(editor_page, renderer, is_enlarged):
    page = editor_page.page
    editor_page.build_editor(DOG)
    editor_page.caption_field.press_sequentially("cat,0,0,1,1")
    editor_page.press_keys("Shift+Home")
    editor_page.click_button("Enlarge" if is_enlarged else "Move")
    paste_events = page.evaluate_handle(RECORD_PASTE_EVENTS)
    start, end = editor_page.to_page_points((0.5, 0.5), (0.6, 0.6))
    page.mouse.move(*start)
    page.mouse.down(button="middle")
    page.mouse.move(*end, steps=2)
    page.mouse.up(button="middle")
    editor_page.wait_for_render()
    assert editor_page.to_page_points((0.5, 0.5))[0] == pytest.approx(end, abs=2)
    assert paste_events.evaluate("(events) => events.length") == 0 and editor_page.regions == [DOG]


def test_buttons_keep_their_positions_when_others_are_hidden(editor_page):
    read_positions = "(buttons) => buttons.map((button) => [button.ariaLabel, button.getBoundingClientRect().x])"
    editor_page.build_editor(DOG, FRAME)
    editor_page.select_row(1)
    buttons = editor_page.editor.locator(".lc-main-toolbar button:visible")
    initial_positions = dict(buttons.evaluate_all(read_positions))
    for keys in (["Control+a"], ["s"], ["v", "Control+a", "Delete"]):
        editor_page.press_keys(*keys)
        assert dict(buttons.evaluate_all(read_positions)).items() < initial_positions.items()


def test_list_scrolls_to_pasted_rows(editor_page):
    editor_page.build_editor(*[DOG] * 20)
    editor_page.select_row(0)
    editor_page.select_row(1, "Shift")
    editor_page.press_keys("Control+c", "Control+v")
    assert editor_page.selection == [20, 21]
    for index in editor_page.selection:
        expect(editor_page.editor.locator("li").nth(index)).to_be_in_viewport(ratio=0.9)


def test_typed_position_holds_and_reduces_the_size(editor_page):
    editor_page.build_editor({"phrase": "dog", "box": [0, 0, 0.5, 0.5]})
    editor_page.select_row(0)
    for label, text, expected_box in (
        ("Left edge", "384", [0.75, 0, 1, 0.5]),
        ("Selection width", "64", [0.75, 0, 0.875, 0.5]),
        ("Top edge", "999", [0.75, 0.998, 0.875, 1]),
    ):
        editor_page.editor.get_by_label(label).click()
        editor_page.page.keyboard.type(text)
        assert editor_page.regions[0]["box"] == expected_box


def test_placeholder_and_selected_row_have_enough_contrast_in_light_theme(editor_page):
    measure_contrast = """(field, [selector, pseudoElement, property]) => {
      const context = new OffscreenCanvas(1, 1).getContext("2d");
      function paintAndGetLuminance(color) {
        context.fillStyle = color;
        context.fillRect(0, 0, 1, 1);
        return ((context.getImageData(0, 0, 1, 1).data[1] / 255 + 0.055) / 1.055) ** 2.4 + 0.05;
      }
      const color = getComputedStyle(field.closest(selector), pseudoElement)[property];
      return paintAndGetLuminance(getComputedStyle(field).backgroundColor) / paintAndGetLuminance(color);
    }"""
    editor_page.build_editor(DOG | {"phrase": ""}, FRAME)
    editor_page.set_setting("Comfy.ColorPalette", "light")
    editor_page.select_row(0)
    field = editor_page.editor.locator("li").first.get_by_placeholder("Object name")
    targets = ["input", "::placeholder", "color"], ["li", None, "outlineColor"]
    contrast_ratios = [field.evaluate(measure_contrast, target) for target in targets]
    editor_page.save_screenshot("light_theme")
    editor_page.set_setting("Comfy.ColorPalette", "dark")
    assert min(contrast_ratios) >= 4.5
    expect(editor_page.editor.locator("li").first).to_have_css("outline-style", "solid")


def test_eraser_clears_the_fill_of_a_scribble_until_undo(editor_page):
    points = [[0.2, 0.2], [0.8, 0.2], [0.5, 0.9], [0.2, 0.2]]
    pond = {"phrase": "pond", "strokes": [{"points": points, "width": 0.04}]}
    editor_page.build_editor(pond)
    editor_page.click_button("Eraser")
    editor_page.click_canvas(0.5, 0.5)
    bitmap = read_layout(editor_page.get_layout_value())[0][0].shape.bitmap
    assert bitmap[[180, 256], 256].tolist() == [1, 0]
    editor_page.press_keys("Control+z")
    assert editor_page.regions == [pond]


def test_move_tool_hits_shapes_and_shows_the_cursor_of_each_drag(editor_page):
    editor_page.build_editor(DOG, FRAME)
    editor_page.select_row(1)
    editor_page.press_keys("v")
    cursors = [get_cursor(editor_page, point) for point in [(0.3, 0.3), (0.7, 0.4), (0.1, 0.3), (0.9, 0.9)]]
    assert cursors == ["move", "default", "move", "nwse-resize"]
    editor_page.drag_mouse((0.3, 0.3), (0.65, 0.3))
    assert editor_page.regions == [DOG | {"box": approx_coordinates(0.55, 0.2, 0.75, 0.45)}, FRAME]


def test_label_drag_moves_its_region_under_the_scribble_tool(editor_page):
    editor_page.build_editor(DOG)
    editor_page.click_button("Scribble")
    editor_page.drag_mouse((0.22, 0.18), (0.57, 0.18))
    assert editor_page.regions == [DOG | {"box": approx_coordinates(0.55, 0.2, 0.75, 0.45)}]


def test_drag_snaps_to_other_regions_unless_snapping_is_off(editor_page):
    editor_page.build_editor(DOG, CAT)
    editor_page.click_button("Move")
    editor_page.drag_mouse((0.3, 0.3), (0.493, 0.393))
    assert editor_page.regions[0]["box"] == [0.4, 0.3, 0.6, 0.55]
    editor_page.press_keys("Control+z", "m")
    editor_page.drag_mouse((0.3, 0.3), (0.493, 0.393))
    assert editor_page.regions[0]["box"] == pytest.approx([0.393, 0.293, 0.593, 0.543], abs=0.003)


def test_selection_stays_on_its_region_after_undo(editor_page):
    editor_page.build_editor(DOG, CAT)
    editor_page.select_row(0)
    editor_page.press_keys("Delete")
    editor_page.select_row(0)
    editor_page.press_keys("Control+z", "Delete")
    assert editor_page.regions == [DOG]


def test_marquee_selection_is_cut_and_pasted_into_another_workflow(editor_page, renderer):
    editor_page.build_editor(DOG, FRAME, CAT)
    editor_page.click_button("Move")
    editor_page.drag_mouse((0.95, 0.7), (0.15, 0.15))
    editor_page.press_keys("Control+x")
    assert editor_page.regions == [FRAME]
    editor_page.build_editor(FRAME)
    editor_page.click_button("Move")
    editor_page.press_keys("Control+v")
    assert editor_page.regions == [FRAME, DOG, CAT] and editor_page.selection == [1, 2]
    assert editor_page.page.evaluate("app.graph.nodes.length") == 2


def test_typed_width_scales_a_mask_from_its_initial_shape(editor_page):
    editor_page.build_editor({"phrase": "stairs", "mask": {"size": [4, 4], "counts": [0, 1, 3, 2, 10]}})
    expect(editor_page.editor.locator(".lc-canvas-size")).to_have_text("512 × 512")
    editor_page.select_row(0)
    width_field = editor_page.editor.get_by_label("Selection width")
    expect(width_field).to_have_value("256")
    width_field.click()
    editor_page.page.keyboard.type("128")
    bitmap = read_layout(editor_page.get_layout_value())[0][0].shape.bitmap
    assert bitmap.sum(axis=0).tolist() == [128] * 64 + [256] * 64 + [0] * 384
    editor_page.press_keys("Enter", "Control+z")
    expect(width_field).to_have_value("256")


def test_eraser_splits_a_scribble_and_leaves_boxes(editor_page):
    editor_page.build_editor(DOG, FRAME)
    editor_page.click_button("Eraser")
    editor_page.drag_mouse((0.35, 0.35), (0.02, 0.35))
    dog, frame = editor_page.regions
    assert dog == DOG and [stroke["points"][-1] for stroke in frame["strokes"]] == [
        approx_coordinates(0.1, 0.3),
        [0.9, 0.9],
    ]


def test_row_drag_sets_depths_and_reorders_the_list(editor_page, renderer):
    editor_page.build_editor(DOG, CAT)
    editor_page.drag_row(1, 0)
    assert editor_page.regions == [DOG | {"depth": 2}, CAT | {"depth": 1}]
    dog_row, cat_row = (row.bounding_box() for row in editor_page.editor.locator(".lc-region-list li").all())
    assert cat_row["y"] < dog_row["y"]


def test_overlay_zooms_at_the_pointer_and_pans_with_space(editor_page):
    page = editor_page.page
    editor_page.build_editor(DOG)
    editor_page.click_button("Enlarge")
    anchor, corner = editor_page.to_page_points((0.4, 0.45), (0, 0))
    page.mouse.move(*anchor)
    page.mouse.wheel(0, -500)
    editor_page.wait_for_render()
    zoomed_anchor, zoomed_corner = editor_page.to_page_points((0.4, 0.45), (0, 0))
    assert zoomed_anchor == pytest.approx(anchor, abs=3) and zoomed_corner[0] < corner[0] - 100
    (target,) = editor_page.to_page_points((0.45, 0.5))
    editor_page.drag_mouse((0.4, 0.45), (0.45, 0.5), modifier="Space")
    assert editor_page.to_page_points((0.4, 0.45))[0] == pytest.approx(target, abs=2)
    assert editor_page.regions == [DOG]
    editor_page.press_keys("0")
    assert editor_page.to_page_points((0, 0)) == [corner]
    editor_page.click_button("Close")


def test_editor_shows_lettering_size_warning_and_only_applicable_buttons(editor_page):
    editor = editor_page.editor
    editor_page.build_editor(DOG | {"text": "WOOF"}, {"phrase": "ant", "box": [0.7, 0.7, 0.75, 0.75]})
    expect(editor.locator("[data-lettering=WOOF]")).to_have_text("dog")
    expect(editor.locator(".lc-label:has(.mdi-alert)")).to_have_text("ant")
    expect(editor.get_by_role("button", name="Delete")).to_be_hidden()
    initial_canvas_box = editor.locator(".lc-canvas").bounding_box()
    editor_page.select_row(1)
    expect(editor.get_by_role("button", name="Delete")).to_be_visible()
    assert editor.locator(".lc-canvas").bounding_box() == initial_canvas_box
    editor_page.set_widgets(width=1024, height=1024)
    expect(editor.get_by_role("img", name="Too small")).to_have_count(0)
    glyphs = editor.locator(".mdi").evaluate_all(
        "(icons) => icons.map((icon) => getComputedStyle(icon, '::before').content)"
    )
    assert glyphs and "none" not in glyphs
