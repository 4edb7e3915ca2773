"""Options, markers and session fixtures. ComfyUI is loaded only if a test outside unit/ is collected."""

import gc
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tools.pack import import_pack
from tools.paths import TOY_ADAPTER, TOY_UNET

import_pack()
pytest_plugins = ["helpers.editor_page"]

UNIT_DIRECTORY = Path(__file__).parent / "unit"
BASE_DIRECTORY = Path(tempfile.mkdtemp(prefix="layout-control-"))
CORE_NODE_MODULES = (
    "bounding_boxes",
    "custom_sampler",
    "edit_model",
    "flux",
    "freelunch",
    "hooks",
    "hypertile",
    "model_advanced",
    "model_downscale",
    "nag",
    "pag",
    "sag",
    "tomesd",
    "torch_compile",
)


@cache
def load_comfyui_once():
    from tools.comfyui.in_process import load_comfyui, load_nodes

    load_comfyui("--cpu", "--use-pytorch-cross-attention", "--base-directory", str(BASE_DIRECTORY))
    load_nodes(*CORE_NODE_MODULES)


def pytest_addoption(parser):
    parser.addoption("--editor-actions", type=int, default=30, help="Random actions in the editor, for each renderer.")


def pytest_configure(config):
    # Keep the order of `pytest_collection_modifyitems`. xdist would start with the files that have the most tests.
    config.option.loadscopereorder = False


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Module) and not collector.path.is_relative_to(UNIT_DIRECTORY):
        load_comfyui_once()


def pytest_collection_modifyitems(items):
    """Run the browser tests together, because they share a page, and then the files with slow tests.

    Otherwise one worker would end the run alone on a long file.
    """
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (not item.get_closest_marker("browser"), item.path not in slow_paths))
    gc.freeze()  # later collections then skip the objects of the imported modules


def pytest_runtest_teardown():
    """Forget the models that a test's exception kept alive. ComfyUI would collect garbage at every later load."""
    if model_management := sys.modules.get("comfy.model_management"):
        loaded_models = model_management.current_loaded_models
        loaded_models[:] = [model for model in loaded_models if not model.is_dead()]


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(BASE_DIRECTORY)


@pytest.fixture(scope="session")
def toy_model():
    from helpers.sampling import ToyModel

    from tools.comfyui.in_process import load_checkpoint

    return ToyModel(*load_checkpoint(TOY_UNET))


@pytest.fixture(scope="session")
def narrow_unet():
    """SD 1.5's structure with 64 channels, as in the reference values."""
    from tools.random_weights.unet import build_unet

    return build_unet(channels=64)


@pytest.fixture
def base_directory():
    """ComfyUI's base directory, which contains input, output and models."""
    return BASE_DIRECTORY


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real ComfyUI server: its address, base directory and process id."""
    from helpers.sampling import Server

    from tools.comfyui.server import prepare_base_directory, run_server

    directory = tmp_path_factory.mktemp("server")
    prepare_base_directory(directory)
    with run_server(directory) as (address, process_id):
        yield Server(address, directory, process_id)


@pytest.fixture(scope="session")
def toy_adapter():
    from layout_control.patches.layoutdiffuse.serialization import load_adapter

    return load_adapter(TOY_ADAPTER)
