"""The Layout Editor's stored value, and the three-way merge of its edits with an upstream layout."""

import json
import random
from dataclasses import replace

import pytest
from helpers.editor_values import CAT, DOG, HEN, create_editor_value, create_layout, create_region
from helpers.messages import raises_layout_error
from layout_control.layout.editor.state import EditorState
from layout_control.layout.editor.three_way_merge import create_source_changed_warning, merge_layouts
from layout_control.layout.formats import ImportOptions
from layout_control.layout.formats.named.layout_json import layout_to_document
from layout_control.layout.regions import Box, build_layout

MOVED_DOG = create_region("dog", 0.7)
# Each case is (edited, source, expected), with the base [DOG, CAT].
MERGE_CASES = {
    "no edits": ([DOG, CAT], [HEN, CAT], [HEN, CAT]),
    "added in source": ([MOVED_DOG, CAT], [DOG, CAT, HEN], [MOVED_DOG, CAT, HEN]),
    "renamed in editor and moved in source": (
        [create_region("wolf", 0.1), CAT],
        [CAT, create_region("dog", 0.2)],
        [CAT, create_region("wolf", 0.2)],
    ),
    "moved in both": (
        [MOVED_DOG, CAT],
        [create_region("dog", 0.2, prompt="pug"), CAT],
        [create_region("dog", 0.7, prompt="pug"), CAT],
    ),
    "deleted in editor": ([CAT], [create_region("dog", 0.2), CAT], [CAT]),
    "moved in editor and deleted in source": ([MOVED_DOG, CAT], [CAT], [CAT, MOVED_DOG]),
    "unchanged in editor and deleted in source": ([DOG, CAT, HEN], [DOG], [DOG, HEN]),
    "added in both": ([DOG, CAT, HEN], [HEN, DOG, CAT], [HEN, DOG, CAT]),
    "unchanged source keeps order": ([create_region("wolf", 0.7), CAT], [DOG, CAT], [create_region("wolf", 0.7), CAT]),
    "empty source": ([MOVED_DOG, CAT], [], [MOVED_DOG]),
}


def parse_state(text):
    return EditorState.parse_text(text, ImportOptions())


@pytest.mark.parametrize(("edited", "source", "expected"), MERGE_CASES.values(), ids=MERGE_CASES)
def test_apply_edits_merges_edits_into_source(edited, source, expected):
    state = parse_state(create_editor_value(build_layout(edited), create_layout(DOG, CAT)))
    assert state.apply_edits(build_layout(source)) == (build_layout(expected), [])


@pytest.mark.parametrize("regions", [(), (DOG,)])
@pytest.mark.parametrize(
    ("base", "edited", "source", "expected"),
    [
        ("dawn", "dawn", "dusk", "dusk"),
        ("dawn", "dawn", "", ""),
        ("dawn", "noon", "dusk", "noon"),
        ("dawn", "", "dawn", ""),
        ("", "", "dusk", "dusk"),
        (None, "", "dusk", "dusk"),
        (None, "noon", "dusk", "noon"),
    ],
)
def test_apply_edits_merges_caption(regions, base, edited, source, expected):
    base_layout = None if base is None else build_layout(regions, base)
    state = parse_state(create_editor_value(build_layout(regions, edited), base_layout))
    assert state.apply_edits(build_layout(regions, source)).layout == build_layout(regions, expected)


def test_apply_edits_keeps_version_2_order_when_source_gains_caption_and_ids():
    wolf = create_region("wolf", 0.7)
    stored = json.loads(create_editor_value(create_layout(wolf, CAT), create_layout(DOG, CAT))) | {"version": 2}
    source = create_layout(replace(DOG, id="1"), replace(CAT, id="2"), caption="a farm")
    layout = parse_state(json.dumps(stored)).apply_edits(source).layout
    assert layout == create_layout(wolf, CAT, caption="a farm")
    assert [region.id for region in layout] == ["", "2"]


def test_parse_text_rejects_repeated_key():
    with raises_layout_error("duplicate_key", key="phrase"):
        parse_state('{"version": 3, "regions": [{"phrase": "", "phrase": "cat", "box": [0, 0, 1, 1]}]}')


def parse_scene(text):
    """Parse "id phrase x, id phrase x; caption". The id "-" is empty."""
    regions, _, caption = text.partition("; ")
    items = (item.split() for item in regions.split(", "))
    return build_layout(
        (create_region(phrase, float(x), id=region_id.strip("-")) for region_id, phrase, x in items), caption
    )


# Each case is (base, source, the index in the source of the base's first region, or None).
ID_CASES = {
    "only region renamed and moved": ("a1 dog .1", "a1 wolf .7", 0),
    "renamed and moved with new caption": ("a dog .1, b cat .3; a dog", "b cat .3, a wolf .7; a wolf", 1),
    "renamed while others move": ("a dog .1, b cat .3", "a wolf .7, b cat .5", 0),
    "sequential id among unchanged regions": ("1 dog .1, 2 cat .3", "1 wolf .7, 2 cat .3", 0),
    "positions swapped": ("a man .1, b man .5", "b man .1, a man .5", 1),
    "id outranks distance": ("1 man .1, 2 man .5", "2 man .15, 1 man .55", 1),
    "row inserted": ("1 man .1, 2 man .5", "1 man .8, 2 man .1, 3 man .5", 1),
    "row removed": ("2 dog .1, 1 sky .5, 3 cat .3", "1 sky .5, 2 cat .3", None),
    "reply in another order": ("1 dog .1, 2 cat .3", "1 cat .6, 2 dog .2", 1),
    "ids regenerated": ("f3a dog .1", "9cb dog .2", 0),
    "unrelated reply": ("1 dog .1", "1 car .7", None),
    "unrelated reply with prefixed ids": ("obj_1 dog .1, obj_2 sky .3", "obj_1 car .7, obj_2 sky .4", None),
    "next scene": ("a dog .1, b cat .3", "a car .7, b tree .5", None),
    "next scene with one region": ("a dog .1; a farm", "a car .7; a road", None),
    "next scene with same background": ("1 dog .1, 2 sky .3; a farm", "1 car .7, 2 sky .3; a road", None),
    "other object with same shape": ("a dog .1, b cat .3", "c car .1, b cat .3", None),
    "editor ids with new caption": (
        "lc-0000000a dog .1, lc-00000001 cat .3; a",
        "lc-0000000a wolf .7, lc-00000001 hen .5; b",
        0,
    ),
    "editor ids with phrases swapped": (
        "lc-0000000a dog .1, lc-0000000b cat .3",
        "lc-0000000b dog .2, lc-0000000a cat .7",
        1,
    ),
    "no id in base": ("- dog .1, - cat .3", "was:cat hen .2, was:dog wolf .7", 1),
    "no id in base and phrase reused": ("- dog .1, - cat .3", "was:cat dog .2, was:dog wolf .7", 1),
    "no id in base and repeated phrase": ("- dog .1, - dog .5", "- dog .5, was:dog wolf .6", 1),
    "renamed twice": ("was:dog fox .1", "was:dog wolf .7", 0),
    "renamed back": ("was:dog fox .1", "- dog .7", 0),
    "duplicate id": ("a dog .1, b cat .3", "a car .7, a tree .5, b cat .3", None),
}


@pytest.mark.parametrize(("base", "source", "expected_index"), ID_CASES.values(), ids=ID_CASES)
def test_merge_applies_edit_and_deletion_only_to_same_object(base, source, expected_index):
    base, source = parse_scene(base), parse_scene(source)
    modified = replace(base[0], text="OPEN")
    after_edit = merge_layouts(base, replace(base, regions=(modified, *base[1:])), source)
    after_deletion = merge_layouts(base, replace(base, regions=base.regions[1:]), source)
    if expected_index is None:
        assert after_edit == (replace(source, regions=(*source, modified)), [])
        assert after_deletion == (source, [])
        assert after_edit.layout[-1].id == ("" if any(region.id == modified.id for region in source) else modified.id)
        return
    target = source[expected_index]
    assert list(after_edit.layout) == [replace(target, text="OPEN") if item is target else item for item in source]
    assert [region.id for region in after_edit.layout] == [
        region.id or modified.id if region is target else region.id for region in source
    ]
    assert list(after_deletion.layout) == [region for region in source if region is not target]
    is_uncertain = target.phrase == "wolf" and not target.id.startswith(("lc-", "was:"))
    expected_fields = [{"old_phrase": "dog", "new_phrase": "wolf"}] if is_uncertain else []
    for result in (after_edit, after_deletion):
        assert [warning.fields for warning in result.warnings] == expected_fields
    assert merge_layouts(base, base, source) == (source, [])


def test_source_changed_warning_names_kept_regions_and_caption():
    source = build_layout([HEN], "a farm")
    merged = merge_layouts(build_layout([DOG, CAT], "a park"), build_layout([MOVED_DOG, CAT], "a wet park"), source)
    warning = create_source_changed_warning(source, merged.layout)
    assert warning.fields["region_note"].fields == {"phrases": "'dog'"}
    assert warning.fields["caption_note"].fields == {"caption": "a wet park", "source_caption": "a farm"}
    assert "Discard changes" in str(warning)
    assert create_source_changed_warning(source, source).fields == {"region_note": "", "caption_note": ""}


def test_apply_edits_deduplicates_region_that_source_also_has():
    rounded_cat = replace(CAT, shape=Box(*(round(value, 4) for value in CAT.shape.corners)))
    distinct_regions = (create_region("cat", 0.31), replace(DOG, prompt="a pug"))
    state = parse_state(create_editor_value(create_layout(DOG, rounded_cat, *distinct_regions)))
    assert state.apply_edits(create_layout(DOG, CAT)).layout.regions == (DOG, CAT, *distinct_regions)


def test_merge_applies_edit_to_nearest_region_with_same_phrase():
    base = build_layout(create_region("person", x) for x in (0.1, 0.4, 0.7))
    edited = create_layout(base[0], replace(base[2], prompt="a chef"))
    source = build_layout(create_region("person", x) for x in (0.72, 0.12, 0.38))
    assert merge_layouts(base, edited, source).layout.regions == (replace(source[0], prompt="a chef"), source[1])


def test_merge_preserves_edits_for_random_sources():
    rng = random.Random(0)

    def sample_regions(count):
        ids = rng.sample(["", "", "1", "2", "x", "y"], count)
        return build_layout(create_region(rng.choice("abc"), rng.randrange(800) / 1000, id=value) for value in ids)

    for _ in range(200):
        base = sample_regions(4)
        modified, added = replace(base[0], prompt="edit 0"), replace(sample_regions(1)[0], prompt="edit 1")
        source = create_layout(*rng.sample(base, rng.randrange(5)), *sample_regions(rng.randrange(3)))
        merged = merge_layouts(base, create_layout(modified, *base[1:], added), source).layout
        assert sorted(region.prompt for region in merged if region.prompt) == ["edit 0", "edit 1"]
        assert merge_layouts(base, base, source).layout == source


def test_build_document_keeps_extra_of_disabled_region_that_source_moved():
    stored = json.loads(create_editor_value(create_layout(replace(DOG, strength=0)), create_layout(DOG)))
    stored["regions"][0]["extra"] = extra = {"strength_when_on": 2.5}
    state = parse_state(json.dumps(stored))
    document = state.build_document(state.apply_edits(create_layout(CAT, create_region("dog", 0.6))).layout)
    cat, dog = layout_to_document(create_layout(CAT, create_region("dog", 0.6, strength=0)))["regions"]
    assert document["regions"] == [cat, dog | {"extra": extra}]
