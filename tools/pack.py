"""Imports the pack under the module name that ComfyUI gives it. This needs neither ComfyUI nor torch."""

import importlib.util
import sys
from types import ModuleType

from .paths import ROOT

PACK = "layout_control"


def import_pack() -> ModuleType:
    if PACK not in sys.modules:
        spec = importlib.util.spec_from_file_location(PACK, ROOT / "__init__.py")
        assert spec and spec.loader
        sys.modules[PACK] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACK])
    return sys.modules[PACK]
