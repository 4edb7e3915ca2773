"""Applies random editor gestures and graph actions, and checks the editor's invariants after each."""

import json
import math
import random

import numpy as np
import pytest
from layout_control.layout.editor.state import UNNAMED_PHRASE, EditorState
from layout_control.layout.formats.options import ImportOptions
from layout_control.layout.regions import Box, Mask, Scribble
from playwright.sync_api import expect

from helpers.editor_page import (
    CHANGE_TRACKER,
    EDITOR,
    EDITOR_NODE,
    EXPORT,
    NODE_ANCHOR,
    RENDERERS,
    SUBGRAPH_NODE,
    approx_coordinates,
    serialize_layout,
)

TEXT_NODE_TYPE = "PrimitiveStringMultiline"
TEXT_NODE = f"app.rootGraph.findNodesByType('{TEXT_NODE_TYPE}')[0]"
INITIAL_REGIONS = (
    {"id": "a", "phrase": "dog", "text": "WOOF", "box": [0.1, 0.2, 0.45, 0.6]},
    {"id": "b", "phrase": "pond", "mask": {"size": [4, 4], "counts": [10, 2, 4]}},
)
MAX_REGION_COUNT = 6
CANVAS_SIDE = 512
GESTURE_PROBABILITY = 0.7
READ_STATE = """async (nodeId) => {
  const { output, workflow } = await app.graphToPrompt();
  const nodes = [workflow, ...(workflow.definitions?.subgraphs ?? [])].flatMap((graph) => graph.nodes);
  const executionId = Object.keys(output).find((id) => id.split(":").includes(nodeId));
  // A promoted value on the subgraph node takes precedence over the editor's.
  const nodePath = executionId.split(":").map((id) => nodes.find((node) => String(node.id) === id));
  const valueOwner = nodePath.find((node) => node.widgets_values?.length);
  const editor = document.querySelector(".lc-editor[data-under-test]");
  const canvas = editor.querySelector(".lc-canvas").getBoundingClientRect();
  const normalizeX = (x) => (x - canvas.left) / canvas.width;
  const normalizeY = (y) => (y - canvas.top) / canvas.height;
  const getEditorText = (label) => editor.querySelector(`[aria-label="${label}"]`).value;
  const rows = editor.querySelectorAll(".lc-region-list li");
  const selection = [...rows.keys()].filter((index) => rows[index].ariaCurrent === "true");
  const renderedRegions = [...editor.querySelectorAll(".lc-bounds")].map((bounds, index) => {
    const { left, top, right, bottom } = bounds.getBoundingClientRect();
    const getField = (label) => rows[index].querySelector(`[aria-label="${label}"]`);
    return {
      corners: [normalizeX(left), normalizeY(top), normalizeX(right), normalizeY(bottom)],
      label: bounds.textContent,
      phrase: getField("Region's name").value,
      strength: Number(getField("Strength").value),
      is_enabled: getField("On").checked,
      depth: getField("Depth").value ? Number(getField("Depth").value) : null,
      texts: String(selection) === String(index) ? ["Region's prompt", "Region's lettering"].map(getEditorText) : null,
    };
  });
  const getOtherValues = (node) => (nodePath.includes(node) ? null : node.widgets_values);
  const graph = nodes.map((node) => [String(node.id), node.mode, node.pos, getOtherValues(node)]);
  return {
    queued_value: output[executionId].inputs.layout,
    saved_value: valueOwner.widgets_values.at(-1),
    rendered_regions: renderedRegions,
    selection,
    coordinates: [...editor.querySelectorAll(".lc-coordinates input")].map((field) => field.valueAsNumber),
    rendered_caption: getEditorText("Layout's caption"),
    graph: graph.sort(([first], [second]) => first.localeCompare(second)),
  };
}"""

IS_ON_LABEL = "([x, y]) => Boolean(document.elementFromPoint(x, y).closest('.lc-label, .lc-rename-field'))"


def get_bounding_corners(shape):
    if isinstance(shape, Box):
        return shape.corners
    if isinstance(shape, Scribble):
        xs, ys = zip(*(point for stroke in shape.strokes for point in stroke.points), strict=True)
        return min(xs), min(ys), max(xs), max(ys)
    assert isinstance(shape, Mask)
    ys, xs = shape.bitmap.nonzero()
    return xs.min() / shape.width, ys.min() / shape.height, (xs.max() + 1) / shape.width, (ys.max() + 1) / shape.height


class EditorFuzzer:
    """An action method may return a postcondition: a predicate that receives the state from before the action."""

    def __init__(self, editor_page, seed):
        self.editor_page = editor_page
        self.page = editor_page.page
        self.rng = random.Random(seed)
        self.action_log = []
        self.is_in_second_tab = True
        self.node_id = self.state = self.layout = None
        for phrase in ("first tab", "second tab"):
            layout = serialize_layout(*INITIAL_REGIONS, {"phrase": phrase, "box": [0.6, 0.1, 0.9, 0.4]}, caption=phrase)
            editor_page.build_workflow((TEXT_NODE_TYPE, {}), (EDITOR, {"layout": layout}), (EXPORT, {}))
            # The graph's undo must not remove the editor.
            self.page.evaluate(f"{CHANGE_TRACKER}.undoQueue.length = 0")
        self.pan_to_target()
        self.check_invariants()

    @property
    def target_node(self):
        return f"app.canvas.graph.getNodeById('{self.node_id}')"

    @property
    def is_in_root_graph(self):
        return self.page.evaluate("app.canvas.graph.isRootGraph")

    def pan_to_target(self):
        """Keep the previous target if it is in the displayed graph, and otherwise choose any editor."""
        candidates = "app.canvas.graph.nodes.filter((node) => node.widgets?.some(({ name }) => name === 'layout'))"
        if not self.page.evaluate(f"{candidates}.length"):
            self.editor_page.open_subgraph()
        node_ids = self.page.evaluate(f"{candidates}.map((node) => String(node.id)).sort()")
        if self.node_id not in node_ids:
            self.node_id = self.rng.choice(node_ids)
        self.editor_page.pan_to_editor(self.target_node)

    def check_invariants(self):
        """Update `state` and `layout`, and assert that the DOM, the API prompt and the saved workflow agree."""
        self.state = state = self.page.evaluate(READ_STATE, self.node_id)
        assert state["queued_value"] == state["saved_value"]
        self.layout = EditorState.parse_text(state["queued_value"], ImportOptions()).layout
        assert state["rendered_caption"] == self.layout.caption != ""
        ids = [region.id for region in self.layout if region.id]
        assert len(set(ids)) == len(ids)
        assert len(state["rendered_regions"]) == len(self.layout)
        for rendered, region in zip(state["rendered_regions"], self.layout, strict=True):
            assert rendered["corners"] == pytest.approx(get_bounding_corners(region.shape), abs=0.002)
            assert rendered["label"] == (rendered["phrase"] or UNNAMED_PHRASE) == region.phrase
            assert (rendered["strength"], rendered["is_enabled"]) == (region.strength, region.strength > 0)
            assert rendered["depth"] == region.depth and rendered["texts"] in (None, [region.prompt, region.text])
        if state["selection"]:
            x0, y0, x1, y1 = self.get_union_corners(state["selection"])
            expected_pixels = [CANVAS_SIDE * value for value in (x0, y0, x1 - x0, y1 - y0)]
            assert state["coordinates"] == pytest.approx(expected_pixels, abs=0.51)

    def get_union_corners(self, indices):
        x0, y0, x1, y1 = zip(*(get_bounding_corners(self.layout[index].shape) for index in indices), strict=True)
        return min(x0), min(y0), max(x1), max(y1)

    def list_gestures(self):
        if len(self.layout) > MAX_REGION_COUNT:
            return [self.delete_region]
        gestures = [self.draw_box, self.draw_scribble, self.paste_table, self.undo_new_region, self.step_editor_history]
        gestures.append(self.type_caption)
        if self.layout:
            gestures += [self.move_region, self.resize_region, self.press_arrow_key, self.duplicate_region]
            gestures += [self.delete_region, self.type_prompt, self.type_phrase, self.toggle_region]
            gestures += [self.duplicate_in_overlay, self.type_lettering, self.type_coordinate, self.paste_regions]
            gestures += [self.move_all_regions, self.draw_snapped_box, self.draw_in_zoomed_overlay, self.cancel_drag]
        if len(self.layout) > 1:
            gestures += [self.restack_region, self.drag_row, self.cut_two_regions, self.undo_deletion]
            gestures.append(self.select_with_marquee)
        if not all(isinstance(region.shape, Box) for region in self.layout):
            gestures += [self.erase_shape, self.erase_shape]
        return gestures

    def list_graph_actions(self):
        """A repeated action has twice the probability."""
        actions = [self.undo_graph, self.undo_graph, self.redo_graph, self.drag_text_node, self.type_in_text_node]
        actions += [self.copy_editor, self.switch_tab, self.advance_subgraph_state, self.advance_subgraph_state]
        return [*actions, self.draw_in_other_renderer]

    def apply_random_action(self):
        is_gesture = self.rng.random() < GESTURE_PROBABILITY
        action = self.rng.choice(self.list_gestures() if is_gesture else self.list_graph_actions())
        previous_state = self.state
        self.action_log.append(action.__name__)
        postcondition = action()
        if is_gesture:
            self.editor_page.wait_for_render()
        else:
            self.pan_to_target()
        self.check_invariants()
        if is_gesture:
            assert self.state["graph"] == previous_state["graph"]
        assert postcondition is None or postcondition(previous_state)

    # Random values and postconditions

    def sample_word(self):
        return f"w{self.rng.randrange(1000)}"

    def sample_point(self):
        """Return a point that is not on a label, from which a drag would move the label's region."""
        while True:
            point = self.rng.uniform(0.1, 0.5), self.rng.uniform(0.15, 0.5)
            if not self.page.evaluate(IS_ON_LABEL, self.editor_page.to_page_points(point)[0]):
                return point

    def select_random_region(self):
        index = self.rng.randrange(len(self.layout))
        self.editor_page.select_row(index)
        return index

    def type_random_phrase(self):
        """The rename field may stay open, so that the next action interrupts it."""
        self.page.keyboard.insert_text(self.sample_word())
        self.editor_page.press_keys(*self.rng.choice([["Enter"], ["Escape"], []]))

    def is_value_unchanged(self, previous_state):
        return self.state["queued_value"] == previous_state["queued_value"]

    def expect_count_change(self, delta):
        return lambda previous_state: len(self.layout) == len(previous_state["rendered_regions"]) + delta

    def expect_rendered_change(self, index, key):
        return lambda previous: self.state["rendered_regions"][index][key] != previous["rendered_regions"][index][key]

    # Editor gestures

    def draw_box(self):
        x, y = self.sample_point()
        self.editor_page.click_button("Box")
        self.editor_page.drag_mouse((x, y), (x + 0.3, y + 0.2), modifier="Control")
        self.type_random_phrase()
        has_new_region = self.expect_count_change(1)
        expected_corners = approx_coordinates(x, y, x + 0.3, y + 0.2)
        return lambda previous: has_new_region(previous) and list(self.layout[-1].shape.corners) == expected_corners

    def draw_snapped_box(self):
        """The drag ends 2 pixels from the right edge. Only another region's line can be nearer."""
        x, y = self.sample_point()
        self.editor_page.click_button("Box")
        self.editor_page.drag_mouse((x, y), (0.996, 0.8))
        self.type_random_phrase()
        right_edges = [get_bounding_corners(region.shape)[2] for region in self.layout]
        return lambda _: any(self.layout[-1].shape.x1 == pytest.approx(x1, abs=1e-4) for x1 in [1, *right_edges])

    def draw_in_zoomed_overlay(self):
        self.editor_page.click_button("Enlarge")
        self.editor_page.press_keys("+", "h")
        self.editor_page.drag_mouse((0.5, 0.5), (0.55, 0.6))
        postcondition = self.draw_box()
        self.editor_page.click_button("Close")
        return postcondition

    def erase_shape(self):
        """Erase from a point of a scribble or a mask, in the selected region only."""
        index = self.rng.choice([index for index, region in enumerate(self.layout) if type(region.shape) is not Box])
        shape, other_regions = self.layout[index].shape, [*self.layout[:index], *self.layout[index + 1 :]]
        if isinstance(shape, Scribble):
            point = shape.strokes[-1].points[-1]
        else:
            ys, xs = shape.bitmap.nonzero()
            point = (xs[-1] + 0.5) / shape.width, (ys[-1] + 0.5) / shape.height
        self.editor_page.click_button("Eraser")
        self.editor_page.select_row(index)
        self.editor_page.drag_mouse(self.sample_point(), point)
        return lambda previous: (
            not self.is_value_unchanged(previous) and all(region in self.layout for region in other_regions)
        )

    def cancel_drag(self):
        self.editor_page.click_button(self.rng.choice(["Move", "Box", "Scribble"]))
        start, end = self.editor_page.to_page_points(self.sample_point(), (0.8, 0.8))
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end)
        self.editor_page.press_keys("Escape")
        self.page.mouse.up()
        return self.is_value_unchanged

    def move_all_regions(self):
        """Select all, and drag one label. Every region moves by the same offset.

        Under the Move tool, a handle could cover the label.
        """
        self.editor_page.click_button(self.rng.choice(["Box", "Scribble"]))
        self.editor_page.press_keys("Control+a")
        box = self.editor_page.labels.first.bounding_box()
        self.page.mouse.move(box["x"] + 5, box["y"] + 5)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + self.rng.choice([-30, 40]), box["y"] + self.rng.choice([-30, 40]))
        self.page.mouse.up()

        def is_rigid(previous_state):
            pairs = zip(self.state["rendered_regions"], previous_state["rendered_regions"], strict=True)
            offsets = [np.subtract(current["corners"], previous["corners"]) for current, previous in pairs]
            return np.ptp(offsets, axis=0).max() < 0.005

        return is_rigid

    def select_with_marquee(self):
        """The drag starts in the margin around the canvas, where there is no region."""
        self.editor_page.click_button("Enlarge")
        self.editor_page.click_button("Move")
        self.editor_page.drag_mouse((-0.08, 0.7), (0.7, -0.005))
        self.editor_page.click_button("Close")
        corners = [get_bounding_corners(region.shape) for region in self.layout]
        inside, near = ({i for i, box in enumerate(corners) if max(box) < limit} for limit in (0.697, 0.703))
        return lambda previous: self.is_value_unchanged(previous) and inside <= set(self.state["selection"]) <= near

    def paste_regions(self):
        index = self.select_random_region()
        self.editor_page.press_keys("Control+c", "Control+v")
        has_new_region = self.expect_count_change(1)
        return lambda previous: has_new_region(previous) and self.layout[-1].phrase == self.layout[index].phrase

    def cut_two_regions(self):
        indices = self.rng.sample(range(len(self.layout)), 2)
        expected_regions = [region for index, region in enumerate(self.layout) if index not in indices]
        self.editor_page.select_row(indices[0])
        self.editor_page.select_row(indices[1], "Shift")
        self.editor_page.press_keys("Control+x")
        return lambda _: list(self.layout) == expected_regions

    def undo_deletion(self):
        """The selection stays on its region when the undo restores the first one."""
        self.editor_page.select_row(0)
        self.editor_page.press_keys("Delete")
        last_index = len(self.layout) - 1
        self.editor_page.select_row(last_index - 1)
        self.editor_page.press_keys("Control+z")
        return lambda previous: self.is_value_unchanged(previous) and self.state["selection"] == [last_index]

    def type_coordinate(self):
        self.editor_page.click_button("Move")
        index = self.select_random_region()
        _, y0, _, y1 = get_bounding_corners(self.layout[index].shape)
        top = self.rng.randint(0, int(CANVAS_SIDE * (1 - y1 + y0)))
        self.editor_page.editor.get_by_label("Top edge").click()
        self.page.keyboard.type(str(top))
        self.editor_page.press_keys("Enter")
        return lambda _: self.state["coordinates"][1] == top

    def drag_row(self):
        source, target = self.rng.sample(range(len(self.layout)), 2)
        depths = [math.inf if region.depth is None else region.depth for region in self.layout]
        was_in_front = (depths[source], source) < (depths[target], target)
        self.editor_page.drag_row(source, target)
        return lambda _: (self.layout[source].depth > self.layout[target].depth) == was_in_front

    def draw_scribble(self):
        x, y = self.sample_point()
        self.editor_page.click_button("Scribble")
        self.editor_page.drag_mouse((x, y), (x + 0.2, y + 0.1), (x + 0.1, y + 0.3))
        self.type_random_phrase()
        return self.expect_count_change(1)

    def paste_table(self):
        word = self.sample_word()
        self.editor_page.click_button("Move")
        self.editor_page.paste_text(f"phrase,x0,y0,x1,y1\n{word},0.2,0.2,0.7,0.6\ncat,0.5,0.5,0.9,0.9")
        expect(self.editor_page.labels).to_have_text([word, "cat"])
        self.editor_page.press_keys("Escape")
        return lambda _: self.layout[0].phrase == word

    def drag_toward_center(self, selector):
        """Select a region, and drag the element `selector` by 12 pixels on each axis."""
        self.editor_page.click_button("Move")
        index = self.select_random_region()
        x0, y0, x1, y1 = self.state["rendered_regions"][index]["corners"]
        box = self.editor_page.editor.locator(selector).bounding_box()
        x, y = box["x"] + box["width"] * 0.5, box["y"] + box["height"] * 0.4
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + (12 if x0 + x1 < 1 else -12), y + (12 if y0 + y1 < 1 else -12))
        self.page.mouse.up()
        return self.expect_rendered_change(index, "corners")

    def move_region(self):
        return self.drag_toward_center(".lc-selected .lc-label")

    def resize_region(self):
        return self.drag_toward_center("[data-handle=se]")

    def press_arrow_key(self):
        index = self.select_random_region()
        x0, _, x1, _ = self.state["rendered_regions"][index]["corners"]
        self.editor_page.press_keys("Shift+ArrowRight" if x0 + x1 < 1 else "Shift+ArrowLeft")
        return lambda _: self.state["rendered_regions"][index]["corners"][0] != x0

    def duplicate_region(self):
        self.select_random_region()
        self.editor_page.press_keys("Control+d")
        return self.expect_count_change(1)

    def delete_region(self):
        """Focus or click an unrelated part of the editor first, which must not take the key."""
        self.select_random_region()
        selector = self.rng.choice(["select", ".lc-canvas-size", ".lc-column-headers"])
        element = self.editor_page.editor.locator(selector).first
        if selector == "select":
            element.focus()
        else:
            box = element.bounding_box()
            self.page.mouse.click(box["x"] + box["width"] - 3, box["y"] + 5)
        self.editor_page.press_keys(self.rng.choice(["Delete", "Backspace"]))
        return self.expect_count_change(-1)

    def type_prompt(self):
        index = self.select_random_region()
        prompt = f"{self.sample_word()}\nand more "
        self.editor_page.editor.get_by_label("Region's prompt").fill(prompt)
        return lambda _: self.layout[index].prompt == prompt

    def type_lettering(self):
        index = self.select_random_region()
        region, lettering = self.layout[index], f"{self.sample_word()}\nSALE"
        self.editor_page.editor.get_by_label("Region's lettering").fill(lettering)
        return lambda _: (self.layout[index].text, self.layout[index].id) == (lettering, region.id)

    def type_caption(self):
        caption = f"{self.sample_word()} at dawn "
        self.editor_page.caption_field.fill(caption)
        return lambda _: self.layout.caption == caption

    def type_phrase(self):
        index = self.rng.randrange(len(self.layout))
        word = self.sample_word()
        self.editor_page.editor.get_by_label("Region's name").nth(index).fill(word)
        return lambda _: self.layout[index].phrase == word

    def toggle_region(self):
        index = self.rng.randrange(len(self.layout))
        self.editor_page.editor.get_by_label("On", exact=True).nth(index).click()
        return self.expect_rendered_change(index, "is_enabled")

    def restack_region(self):
        index = self.select_random_region()
        label, get_extreme = self.rng.choice([("To front", min), ("To back", max)])
        self.editor_page.click_button(label)
        return lambda _: self.layout[index].depth == get_extreme(region.depth or 0 for region in self.layout)

    def duplicate_in_overlay(self):
        self.editor_page.click_button("Enlarge")
        self.duplicate_region()
        self.editor_page.click_button("Close")
        self.editor_page.press_keys("Control+d")
        return self.expect_count_change(2)

    def undo_new_region(self):
        """Undo, redo and undo directly after drawing, while the rename field has the focus."""
        x, y = self.sample_point()
        self.editor_page.click_button("Scribble")
        self.editor_page.drag_mouse((x, y), (x + 0.2, y + 0.1))
        self.editor_page.press_keys("Control+z", "Control+Shift+z", "Control+z")
        return self.is_value_unchanged

    def step_editor_history(self):
        self.editor_page.click_button("Move")
        self.editor_page.press_keys(*self.rng.choices(["Control+z", "Control+z", "Control+y"], k=2))

    # Graph actions

    def undo_graph(self):
        self.editor_page.press_graph_shortcut("Control+z")

    def redo_graph(self):
        self.editor_page.press_graph_shortcut("Control+y")

    def drag_text_node(self):
        if not self.is_in_root_graph:
            return self.undo_graph()
        self.editor_page.pan_to_node(TEXT_NODE)
        x, y = NODE_ANCHOR[0] + 150, NODE_ANCHOR[1] - 15
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x - 10, y + self.rng.choice([-30, 30]), steps=2)
        self.page.mouse.up()
        return lambda previous: self.is_value_unchanged(previous) and self.state["graph"] != previous["graph"]

    def type_in_text_node(self):
        if not self.is_in_root_graph:
            return self.redo_graph()
        self.editor_page.pan_to_node(TEXT_NODE)
        self.page.mouse.click(NODE_ANCHOR[0] + 100, NODE_ANCHOR[1] + 70)
        word = self.sample_word()
        self.page.keyboard.type(word)
        return lambda previous: self.is_value_unchanged(previous) and word in json.dumps(self.state["graph"])

    def copy_editor(self):
        """Remove any other editor, copy and paste the target, and make the copy the target.

        Choosing Scribble clears the selection, so that Ctrl+C copies the node.
        """
        if not self.is_in_root_graph or self.page.evaluate(f"Boolean({self.target_node}.subgraph)"):
            return self.switch_tab()
        editors = f"app.rootGraph.findNodesByType('{EDITOR}')"
        other_editors = f"{editors}.filter((node) => node !== {self.target_node})"
        self.page.evaluate(f"{other_editors}.forEach((node) => node.graph.remove(node))")
        self.editor_page.click_button("Scribble")
        self.editor_page.press_keys("Control+c")
        self.editor_page.press_graph_shortcut("Control+v")
        self.page.wait_for_function(f"{editors}.length === 2")
        self.node_id = self.page.evaluate(
            f"""() => {{
              const [copy] = {other_editors};
              copy.pos = [copy.pos[0], 1000 * Number(copy.id)];
              return String(copy.id);
            }}"""
        )
        return self.is_value_unchanged

    def switch_tab(self):
        direction = "Previous" if self.is_in_second_tab else "Next"
        self.editor_page.execute_command(f"Workspace.{direction}OpenedWorkflow")
        self.is_in_second_tab = not self.is_in_second_tab

    def advance_subgraph_state(self):
        """Apply the next of: convert the editor to a subgraph, open that, promote `layout`, exit the subgraph."""
        if self.is_in_root_graph:
            has_subgraph = self.page.evaluate(f"Boolean({SUBGRAPH_NODE})")
            if not has_subgraph:
                self.page.evaluate(f"() => {{ app.rootGraph.convertToSubgraph(new Set([{self.target_node}])); }}")
            self.editor_page.open_subgraph()
            return None if has_subgraph else self.is_value_unchanged
        if not self.page.evaluate(f"{EDITOR_NODE}.isInputConnected({EDITOR_NODE}.findInputSlot('layout'))"):
            self.editor_page.promote_widget(EDITOR, "layout")
            return self.is_value_unchanged
        self.editor_page.execute_command("Comfy.Graph.ExitSubgraph")
        self.node_id = self.page.evaluate(f"String({SUBGRAPH_NODE}.id)")
        return self.is_value_unchanged

    def draw_in_other_renderer(self):
        original_renderer = self.editor_page.renderer
        (other_renderer,) = set(RENDERERS) - {original_renderer}
        self.editor_page.set_renderer(other_renderer)
        self.pan_to_target()
        self.check_invariants()
        postcondition = self.draw_box()
        self.editor_page.set_renderer(original_renderer)
        return postcondition
