"""Skips the tests of a model family that this version of ComfyUI lacks."""

import pytest


@pytest.fixture(autouse=True)
def skip_unavailable_family(request):
    from helpers.dit import require_family

    if callspec := getattr(request.node, "callspec", None):
        require_family(callspec.params.get("family"))
