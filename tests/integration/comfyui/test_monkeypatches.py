"""The permanent patches are idempotent, and cannot affect a call that has no layout."""

import ast
from types import ModuleType

import comfy.sampler_helpers
import pytest
import torch
from layout_control.patches.comfyui import keys, monkeypatches
from layout_control.patches.comfyui.monkeypatches import PatchTarget, install_post_hook

from tools.paths import ROOT


@pytest.fixture
def patch_target():
    owner = ModuleType("owner")
    owner.join = lambda first, second, suffix="": f"joined{suffix}"
    return PatchTarget(owner, "join", ("first", "second"))


def create_variadic_wrapper(owner, name):
    """Return a wrapper that hides the function's signature, as other packs' monkeypatches do."""
    original = getattr(owner, name)
    return lambda *args, **kwargs: original(*args, **kwargs)


def test_post_hook_gets_its_arguments_through_a_variadic_wrapper(patch_target):
    calls = []
    patch_target.owner.join = create_variadic_wrapper(patch_target.owner, "join")
    install_post_hook(patch_target, lambda *arguments: calls.append(arguments))
    assert (patch_target.owner.join(1, 2, "!"), patch_target.owner.join(second=2, first=1)) == ("joined!", "joined")
    assert calls == [("joined!", 1, 2), ("joined", 1, 2)]


def test_second_installation_replaces_the_hook_under_another_packs_wrapper(patch_target):
    calls = []
    install_post_hook(patch_target, lambda *_: calls.append("old"))
    patch_target.owner.join = create_variadic_wrapper(patch_target.owner, "join")
    install_post_hook(patch_target, lambda *_: calls.append("new"))
    patch_target.owner.join(1, 2)
    assert calls == ["new"]


def test_hook_exception_propagates_only_from_a_call_with_a_layout(patch_target):
    install_post_hook(patch_target, lambda *_: 1 / 0)
    assert patch_target.owner.join([[torch.zeros(1), {"pooled_output": None}]], 2) == "joined"
    with pytest.raises(ZeroDivisionError):
        patch_target.owner.join({"positive": [{keys.LAYOUT: None}]}, 2)


def test_missing_function_is_logged_and_not_patched(patch_target, caplog):
    missing = patch_target._replace(name="absent")
    install_post_hook(missing, print)
    assert not monkeypatches.has_post_hook(missing) and "has no owner.absent" in caplog.text


def test_sampling_works_when_another_pack_wrapped_prepare_model_patcher_first(toy_model, monkeypatch):
    run_inputs = [{"positive": toy_model.encode_text("a circle")}, {"model": toy_model.apply_method("apply")}]
    expected_latents = [toy_model.sample_latent(steps=1, **inputs) for inputs in run_inputs]
    module, name = comfy.sampler_helpers, "prepare_model_patcher"
    hook = getattr(module, monkeypatches.REGISTRY_ATTRIBUTE)[name]
    monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(module, name, create_variadic_wrapper(module, name))
    monkeypatch.setattr(module, monkeypatches.REGISTRY_ATTRIBUTE, {})
    assert "mask" not in toy_model.encode_layout()[0][1], (
        "Without the hook, ComfyUI would apply the coordinate grid as a mask."
    )
    install_post_hook(monkeypatches.PREPARE_MODEL_PATCHER, hook)
    for inputs, expected in zip(run_inputs, expected_latents, strict=True):
        assert torch.equal(toy_model.sample_latent(steps=1, **inputs), expected)


def test_setattr_appears_only_in_the_monkeypatches_module():
    files = [file for directory in ("nodes", "patches", "layout") for file in (ROOT / directory).rglob("*.py")]
    assert [
        file.name
        for file in files
        if any(isinstance(node, ast.Name) and node.id == "setattr" for node in ast.walk(ast.parse(file.read_bytes())))
    ] == ["monkeypatches.py"]
