"""A page object for the real ComfyUI frontend in headless Chromium, and the pytest plugin that provides it.

A `node` argument is a JavaScript expression. Points are `(x, y)` in fractions of the editor's canvas.
"""

import json
import os
import shutil
import uuid
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from docs.queue_layouts import send_request
from tools.comfyui.workflows import find_template_files
from tools.pack import PACK
from tools.paths import OUTPUT

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
# Optimizing compilers and concurrent garbage collection cost more CPU time than they save in tests this short.
V8_FLAGS = "--max-optimized-bytecode-size=0 --no-maglev --min-semi-space-size=64 --single-threaded-gc"
VIEWPORT = {"width": 1500, "height": 950}
RENDERERS = ("classic", "nodes2")
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.ColorPalette": "dark",
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Graph.CanvasInfo": False,
}
RUN_TIMEOUT_MS = 180_000
NODE_ANCHOR = (450, 150)
"""The page position, in pixels, to which `pan_to_node` moves a node's top left corner."""

EDITOR, IMPORT, EXPORT = "LayoutControlEditor", "LayoutControlImport", "LayoutControlExport"
REPORT_LABELS = {
    IMPORT: "the detected format and assumptions",
    "LayoutControlTextEncode": "the words matched to each region",
    "LayoutControlCheck": "missing, misplaced or extra objects",
    "LayoutControlSaveDataset": "the saved files",
}

EDITOR_NODE = f"app.canvas.graph.findNodesByType('{EDITOR}')[0]"
SUBGRAPH_NODE = "app.rootGraph.nodes.find((node) => node.subgraph)"
ACTIVE_WORKFLOW = "app.extensionManager.workflow.activeWorkflow"
CHANGE_TRACKER = f"{ACTIVE_WORKFLOW}.changeTracker"

RECORD_PACK_WARNINGS = f"""{{
  const warn = console.warn;
  window.packWarnings = [];
  console.warn = (...args) => {{
    const isFromPack = new Error().stack.includes("/extensions/{PACK}/");
    if (isFromPack || String(args[0]).includes("ComfyUI Notice")) packWarnings.push(String(args[0]));
    warn(...args);
  }};
}}"""
# No test uses ComfyUI's own subgraph blueprints or templates, which take seconds to load and to render.
STUB_CORE_CATALOGS = """{
  const { fetch } = window;
  window.fetch = (url, ...args) =>
    String(url).endsWith("/global_subgraphs") ? Promise.resolve(Response.json({})) : fetch(url, ...args);
  const { open } = XMLHttpRequest.prototype;
  XMLHttpRequest.prototype.open = function (method, url, ...args) {
    open.call(this, method, String(url).endsWith("/templates/index.json") ? "data:application/json,[]" : url, ...args);
  };
}"""
# Without a GPU, each frame of an animation, a blur, a shadow or a pattern fill is rasterized on the CPU.
DISABLE_VISUAL_EFFECTS = """() => {
  const style = document.createElement("style");
  style.textContent = `*, ::before, ::after {
    animation-duration: 0s !important; transition-duration: 0s !important; backdrop-filter: none !important;
    filter: none !important; box-shadow: none !important;
  }`;
  document.head.append(style);
  Object.assign(app.canvas, { background_image: null, render_shadows: false });
}"""
# A closed tab's name is reused, and with it the key of its stored run results.
CLOSE_INACTIVE_WORKFLOWS = """async () => {
  const store = app.extensionManager.workflow;
  for (const workflow of [...store.openWorkflows]) if (!store.isActive(workflow)) await store.closeWorkflow(workflow);
  localStorage.removeItem("LayoutControl.LastRuns");
}"""
WAIT_FOR_RENDER = f"""async () => {{
  const waitForFrame = () => new Promise(requestAnimationFrame);
  await waitForFrame();
  while ({CHANGE_TRACKER}._restoringState) await waitForFrame();
  await waitForFrame();
}}"""
MARK_EDITOR_AT_ANCHOR = f"""(zoom) => {{
  const isAtAnchor = (editor) => {{
    const {{ x, y, width }} = editor.getBoundingClientRect();
    const [dx, dy] = [x - {NODE_ANCHOR[0]}, y - {NODE_ANCHOR[1]}];
    return width && Math.abs(dx) < 30 * zoom && dy > 0 && dy < 200 * zoom;
  }};
  const editors = [...document.querySelectorAll(".lc-editor")];
  return editors.filter((editor) => editor.toggleAttribute("data-under-test", isAtAnchor(editor))).length === 1;
}}"""
WAIT_FOR_EXECUTION = f"""() => new Promise((resolve, reject) => {{
  const outputs = {{}};
  setTimeout(() => reject(new Error("The run did not finish within {RUN_TIMEOUT_MS} ms.")), {RUN_TIMEOUT_MS});
  app.api.addEventListener("executed", ({{ detail }}) => (outputs[detail.node] = detail.output));
  for (const type of ["execution_success", "execution_error"]) {{
    app.api.addEventListener(type, ({{ detail }}) => {{
      window.lastExecution = detail;
      resolve(outputs);
    }}, {{ once: true }});
  }}
}})"""


def find_node(node_type):
    """Return JavaScript for the first node of `node_type` in the displayed graph."""
    return f"app.canvas.graph.findNodesByType('{node_type}')[0]"


def find_widget(node, name):
    """Return JavaScript for the widget `name` of `node`."""
    return f"{node}.widgets.find((widget) => widget.name === '{name}')"


def create_prompt(*nodes):
    """Return a prompt in API format from `(class_type, inputs)` pairs, with ids from 1."""
    return {str(index): {"class_type": kind, "inputs": inputs} for index, (kind, inputs) in enumerate(nodes, 1)}


def serialize_layout(*regions, version=3, **document_fields):
    return json.dumps({"version": version, "regions": regions, **document_fields})


def read_workflow_file(name):
    return json.loads(find_template_files()[name].read_text())


def approx_coordinates(*coordinates):
    """The tolerance allows for pointer positions that are rounded to pixels."""
    return pytest.approx(list(coordinates), abs=0.012)


def remove_generated_id(region):
    is_generated = str(region.get("id")).startswith(("lc-", "was:"))
    return {key: value for key, value in region.items() if key != "id" or not is_generated}


def is_post_to(route):
    """Return a predicate for Playwright's `expect_response`."""
    return lambda response: response.request.method == "POST" and response.url.endswith(route)


class EditorPage:
    def __init__(self, page):
        self.page = page
        self.console_errors = []
        # Playwright starts to intercept file dialogs only some time after the first listener is added.
        page.on("filechooser", lambda _: None)
        page.on("pageerror", lambda error: self.console_errors.append(f"{error} {error.stack}"))
        page.on("console", self._record_console_message)
        page.add_init_script(RECORD_PACK_WARNINGS)
        page.add_init_script(STUB_CORE_CATALOGS)

    def _record_console_message(self, message):
        if message.type == "error":
            self.console_errors.append(f"{message.text} {message.location}")

    # The page

    def wait_for_startup(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow.activeWorkflow && app.graph.nodes", polling=100, timeout=90000
        )
        self.page.evaluate(DISABLE_VISUAL_EFFECTS)
        expect(self.page.locator("#splash-loader")).to_have_count(0, timeout=30000)

    def reload_page(self):
        self.page.reload()
        self.wait_for_startup()

    def close_inactive_workflows(self):
        """Each open tab slows down every later workflow load."""
        self.page.evaluate(CLOSE_INACTIVE_WORKFLOWS)

    def wait_for_render(self):
        self.page.evaluate(WAIT_FOR_RENDER)

    @property
    def renderer(self):
        return RENDERERS[self.page.evaluate("Number(LiteGraph.vueNodesMode)")]

    def set_renderer(self, renderer):
        if renderer != self.renderer:
            self.set_setting("Comfy.VueNodes.Enabled", renderer == "nodes2")
            self.wait_for_render()

    def set_setting(self, name, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def execute_command(self, name):
        self.page.evaluate("(name) => app.extensionManager.command.execute(name)", name)
        self.wait_for_render()

    def save_screenshot(self, name):
        """Write output/screenshots/`name`_`renderer`.png if the environment variable SCREENSHOTS is set."""
        if os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=OUTPUT / "screenshots" / f"{name}_{self.renderer}.png")

    # Workflows. Each load opens a new tab.

    def load_workflow(self, workflow):
        self.page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)

    def open_as_template(self, workflow):
        """Load `workflow` like the Templates dialog, which fits the graph to the window."""
        script = "(workflow) => app.loadGraphData(workflow, true, true, null, { openSource: 'template' })"
        self.page.evaluate(script, workflow)
        assert self.page.evaluate("app.graph.nodes.every((node) => node.type in LiteGraph.registered_node_types)")

    def build_workflow(self, *nodes):
        """Create a row of `(type, widget values)` nodes, each linked to the first matching input of the next."""
        self.page.evaluate(
            f"""async (nodes) => {{
              await app.loadGraphData({{ version: 0.4, nodes: [], links: [] }});
              let previous;
              for (const [nodeType, values] of nodes) {{
                const node = LiteGraph.createNode(nodeType);
                node.pos = [previous ? previous.pos[0] + Math.max(previous.size[0] + 40, 420) : 150, 180];
                app.graph.add(node);
                for (const widget of node.widgets ?? []) widget.value = values[widget.name] ?? widget.value;
                const outputType = previous?.outputs[0]?.type;
                const slot = node.inputs.findIndex(({{ type, widget }}) => !widget && type === outputType);
                if (slot >= 0) previous.connect(0, node, slot);
                previous = node;
              }}
              {CHANGE_TRACKER}.captureCanvasState();
            }}""",
            nodes,
        )

    def build_editor(self, *regions, version=3):
        """Create a workflow of a Layout Editor with `regions` and a Layout Export, and pan to the editor."""
        self.build_workflow((EDITOR, {"layout": serialize_layout(*regions, version=version)}), (EXPORT, {}))
        self.pan_to_editor()

    def load_prompt(self, prompt):
        """Open a workflow in API format, with its nodes in a row in the order of their ids."""
        name = uuid.uuid4().hex
        # In frontend 1.47, `loadApiJson` leaves the canvas in the previous workflow's subgraph.
        if not self.page.evaluate("app.canvas.graph.isRootGraph"):
            self.build_workflow()
        self.page.evaluate("([prompt, name]) => app.loadApiJson(prompt, name)", [prompt, name])
        self.page.wait_for_function(f"(name) => {ACTIVE_WORKFLOW}.filename === name", arg=name)
        self.page.evaluate("app.graph.nodes.forEach((node) => { node.pos = [450 * Number(node.id), 150]; })")

    def get_active_workflow(self):
        """Return a handle for `switch_to_workflow`."""
        return self.page.evaluate_handle(ACTIVE_WORKFLOW)

    def switch_to_workflow(self, workflow):
        self.page.evaluate("(workflow) => app.loadGraphData(workflow.activeState, true, true, workflow)", workflow)

    @property
    def api_prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    # The graph

    def pan_to_node(self, node, zoom=1.0):
        self.page.evaluate(
            f"""async (zoom) => {{
              await ({WAIT_FOR_RENDER})();
              const [x, y] = {node}.pos;
              app.canvas.ds.scale = zoom;
              app.canvas.ds.offset = [{NODE_ANCHOR[0]} / zoom - x, {NODE_ANCHOR[1]} / zoom - y];
              app.canvas.draw(true, true);
              await ({WAIT_FOR_RENDER})();
            }}""",
            zoom,
        )

    def pan_to_editor(self, node=EDITOR_NODE, zoom=1.0):
        """Pan to `node`, and make its editor the one that `self.editor` locates."""
        self.pan_to_node(node, zoom)
        self.page.wait_for_function(MARK_EDITOR_AT_ANCHOR, arg=zoom)

    def set_widget(self, node_type, name, value):
        self.page.evaluate(f"(value) => {{ {find_widget(find_node(node_type), name)}.value = value; }}", value)

    def set_widgets(self, **values):
        """Set the widgets with these names in all nodes, and call their callbacks."""
        self.page.evaluate(
            """(values) => app.graph.nodes.flatMap((node) => node.widgets ?? [])
              .filter((widget) => widget.name in values)
              .forEach((widget) => { widget.value = values[widget.name]; widget.callback?.(widget.value); })""",
            values,
        )

    def convert_to_subgraph(self, node_type):
        """Move the first node of `node_type` into a new subgraph, and open that."""
        self.page.evaluate(
            f"""() => {{
              const {{ subgraph, node }} = app.canvas.graph.convertToSubgraph(new Set([{find_node(node_type)}]));
              app.canvas.openSubgraph(subgraph, node);
            }}"""
        )

    def open_subgraph(self):
        self.page.evaluate(f"app.canvas.openSubgraph({SUBGRAPH_NODE}.subgraph, {SUBGRAPH_NODE})")
        self.wait_for_render()

    def promote_widget(self, node_type, name):
        """Promote a string widget of a node in the open subgraph, like the widget's context menu."""
        self.page.evaluate(
            f"""(name) => {{
              const node = {find_node(node_type)};
              node.graph.addInput(name, "STRING").connect(node.inputs.find((input) => input.name === name), node);
            }}""",
            name,
        )

    def wait_for_undo_step(self):
        """Frontends after 1.47 merge the changes that follow an undo step within 50 ms into that step."""
        self.page.evaluate(f"{CHANGE_TRACKER}.squashState?.()")

    def click_graph_background(self):
        self.page.mouse.click(NODE_ANCHOR[0] - 60, NODE_ANCHOR[1] + 300)

    def press_graph_shortcut(self, combination):
        """Focus the graph and hold the keys for at least one frame.

        ComfyUI handles Ctrl+Z one frame after the browser has undone the page's last text input. If the key is
        released by then, ComfyUI records the browser's undo as a step, and undoes that instead of the last one.
        """
        keys = combination.split("+")
        self.page.locator("#graph-canvas").focus()
        for key in keys:
            self.page.keyboard.down(key)
        self.wait_for_render()
        for key in reversed(keys):
            self.page.keyboard.up(key)
        self.wait_for_render()

    # Execution

    def run_workflow(self):
        """Queue the workflow and wait for it. Return the `ui` outputs by node id."""
        # A quick run finishes before the response to its submission arrives.
        return self.page.evaluate(
            f"async () => (await Promise.all([({WAIT_FOR_EXECUTION})(), app.queuePrompt(0)]))[0]",
        )

    def run_with_late_response(self):
        """Like `run_workflow`, but hold the response to `POST /prompt` until execution has finished."""
        self.page.evaluate(
            """() => {
              const { fetch } = window;
              window.fetch = async (url, options) => {
                if (options?.method !== "POST" || !String(url).endsWith("/prompt")) return fetch(url, options);
                window.fetch = fetch;
                const response = await fetch(url, options);
                await window.execution;
                // The page's own listeners for the last event may still be pending.
                await new Promise((resolve) => setTimeout(resolve));
                window.wasResponseHeld = true;
                return response;
              };
            }"""
        )
        outputs = self.page.evaluate(
            f"""async () => {{
              Object.assign(window, {{ execution: ({WAIT_FOR_EXECUTION})(), wasResponseHeld: false }});
              await app.queuePrompt(0);
              return execution;
            }}"""
        )
        assert self.page.evaluate("wasResponseHeld")
        return outputs

    @property
    def last_execution(self):
        """The detail of the last run's `execution_success` or `execution_error` event."""
        return self.page.evaluate("lastExecution")

    @property
    def notifications(self):
        return self.page.locator(".lc-notification")

    def get_report(self, node_type):
        return self.page.get_by_role("textbox", name=REPORT_LABELS[node_type])

    # The editor of the last `pan_to_editor`

    @property
    def editor(self):
        return self.page.locator(".lc-editor[data-under-test]")

    @property
    def caption_field(self):
        return self.editor.get_by_label("Layout's caption")

    @property
    def labels(self):
        return self.editor.locator(".lc-label")

    def get_layout_value(self, node=EDITOR_NODE):
        return self.page.evaluate(f"{find_widget(node, 'layout')}.value")

    @property
    def regions(self):
        """The regions in the `layout` widget of the first editor in the displayed graph, without generated ids."""
        return [remove_generated_id(region) for region in json.loads(self.get_layout_value())["regions"]]

    def to_page_points(self, *points):
        canvas = self.editor.locator(".lc-canvas").bounding_box()
        return [(canvas["x"] + x * canvas["width"], canvas["y"] + y * canvas["height"]) for x, y in points]

    def click_canvas(self, x, y):
        self.page.mouse.click(*self.to_page_points((x, y))[0])

    def drag_mouse(self, *points, modifier=None):
        start, *waypoints = self.to_page_points(*points)
        if modifier:
            self.page.keyboard.down(modifier)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        for waypoint in waypoints:
            self.page.mouse.move(*waypoint, steps=2)
        self.page.mouse.up()
        if modifier:
            self.page.keyboard.up(modifier)

    def click_button(self, label):
        self.editor.get_by_role("button", name=label, exact=True).click()

    def select_row(self, index, *modifiers):
        self.editor.locator(".lc-swatch").nth(index).click(modifiers=modifiers)

    def drag_row(self, source_index, target_index):
        """Drag the row of one region onto that of another. The indices are those of the regions."""
        swatches = self.editor.locator(".lc-swatch")
        swatches.nth(source_index).hover()
        self.page.mouse.down()
        swatches.nth(target_index).scroll_into_view_if_needed()
        box = swatches.nth(target_index).bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
        self.page.mouse.up()

    @property
    def selection(self):
        """The indices of the selected regions."""
        script = "(rows) => [...rows.keys()].filter((index) => rows[index].ariaCurrent === 'true')"
        return self.editor.locator(".lc-region-list li").evaluate_all(script)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def enter_phrase(self, phrase):
        self.page.keyboard.insert_text(phrase)
        self.press_keys("Enter")

    def paste_text(self, text):
        self.page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
        self.press_keys("Control+v")

    def drop_file(self, *paths):
        """Drop files on the canvas with the events of a drag from the desktop."""
        devtools = self.page.context.new_cdp_session(self.page)
        ((x, y),) = self.to_page_points((0.5, 0.5))
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for event_type in ("dragEnter", "dragOver", "drop"):
            devtools.send("Input.dispatchDragEvent", {"type": event_type, "x": x, "y": y, "data": data})


class SharedBrowser:
    """One page for all consecutive browser tests, because loading the frontend takes about 8 s of CPU time."""

    def __init__(self, address):
        self._address = address
        self._exit_stack = ExitStack()
        self._editor_page = None

    def get_page(self):
        if self._editor_page is None:
            self.close_browser()
            self._editor_page = self._launch_browser()
        return self._editor_page

    def _launch_browser(self):
        send_request(f"{self._address}/settings", SETTINGS)
        playwright = self._exit_stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", f"--js-flags={V8_FLAGS}"])
        permissions = ["clipboard-read", "clipboard-write"]
        editor_page = EditorPage(browser.new_page(viewport=VIEWPORT, has_touch=True, permissions=permissions))
        editor_page.page.goto(self._address)
        editor_page.wait_for_startup()
        return editor_page

    def close_browser(self):
        self._editor_page = None
        self._exit_stack.close()


HAS_FAILED = pytest.StashKey[bool]()
SHARED_BROWSER = pytest.StashKey[SharedBrowser]()


def pytest_exception_interact(node):
    node.stash[HAS_FAILED] = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Close the browser after a failure, which can leave a dialog open, and before a test without the marker.

    An idle page uses CPU time, and Playwright's event loop makes `asyncio.run` fail.
    """
    try:
        return (yield)
    finally:
        is_reusable = nextitem and nextitem.get_closest_marker("browser") and HAS_FAILED not in item.stash
        if SHARED_BROWSER in item.config.stash and not is_reusable:
            item.config.stash[SHARED_BROWSER].close_browser()


@pytest.fixture(scope="session")
def shared_browser(pytestconfig, server):
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("Chromium was not found. Add it to PATH, or set CHROMIUM to its executable.")
    pytestconfig.stash[SHARED_BROWSER] = browser = SharedBrowser(server.address)
    yield browser
    browser.close_browser()


@pytest.fixture
def editor_page(shared_browser):
    """The page, under either renderer. The test fails if the pack logs an error to the console."""
    editor_page = shared_browser.get_page()
    editor_page.close_inactive_workflows()
    editor_page.console_errors.clear()
    yield editor_page
    assert not [error for error in editor_page.console_errors if PACK in error]


@pytest.fixture(scope="module", params=RENDERERS)
def renderer_name(request):
    """Module scope makes pytest group a file's tests by renderer."""
    return request.param


@pytest.fixture
def renderer(editor_page, renderer_name):
    """Run the test once under each renderer."""
    editor_page.set_renderer(renderer_name)
    return renderer_name
