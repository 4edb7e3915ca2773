"""Free-text phrases resolve to COCO-Stuff class names."""

import itertools
import json

import pytest
from layout_control.layout.errors import LayoutError
from layout_control.layout.prompt.class_matching import ClassMatcher

from tools.paths import ROOT

COCO_STUFF_NAMES = json.loads((ROOT / "patches" / "layoutdiffuse" / "coco_stuff_classes.json").read_text())[:-1]
# COCO has no annotations for these classes, so the published adapter has no names for them.
UNANNOTATED_NAMES = (
    "street sign",
    "hat",
    "shoe",
    "eye glasses",
    "plate",
    "mirror",
    "window",
    "desk",
    "door",
    "blender",
    "hair brush",
)
CLASS_NAMES = ["" if name in UNANNOTATED_NAMES else name for name in COCO_STUFF_NAMES]
MATCHER = ClassMatcher(CLASS_NAMES)
PHRASES_BY_CLASS = {
    "person": "a lady; a guy; a baby; a group of people; a crowd; two kids; an old couple; 1girl; a man's son; "
    "a man holds an umbrella; a woman wears a tie; the man skis; a man and a woman; women carry umbrellas; "
    "a tennis player; a little girl, smiling; a police officer; a baby in a bed; a crowd of tourists; "
    "a person who is on a horse; the lady waters flowers; a red-haired girl; man in suit",
    "dog": "a dog next to a bench; a dog chases a cat; (dog:1.3); a (brown:1.2) ((dog)); a couple of dogs; A dog.; "
    r"dog \(on a bench\); a man's dog; a photo of a dog; close-up of a dog; a big, fluffy dog; dog_on_bench; "
    "a golden retriever; a dog outdoors; a pack of wild dogs; a dog happily chasing a cat; one of the dogs",
    "cat": "cat inside a bowl; an orange and white cat; an orange, fluffy cat; a tabby cat; a cat asleep on a bed",
    "bicycle": "a bike; a mountain bike; a row of bikes",
    "motorcycle": "a motor bike; a dirt bike; a moped",
    "cow": "a herd of cattle; a herd of cows grazing",
    "sheep": "a flock of sheep; sheep eat grass",
    "elephant": "a baby elephant; an adult elephant; a baby african elephant",
    "skis": "a pair of skis; red skis",
    "scissors": "a pair of scissors; a red scissors",
    "pizza": "a slice of pizza; a pizza topped with broccoli",
    "bowl": "a bowl of oranges; dog bowls; a bowl full of apples",
    "orange": r"an orange; a blue orange; orange \(fruit\); an orange sitting on a table; a juicy orange; two oranges",
    "traffic light": "traffic lights on a pole; a red traffic light",
    "teddy bear": "a stuffed bear; a teddy",
    "mountain": "a snow covered mountain; snow-capped mountains",
    "floor-wood": "a wooden floor",
    "parking meter": "a city parking meter; a parking meter beside a car",
    "stop sign": "a red stop sign; two stop signs",
    "train": "a passenger train; a toy train",
    "leaves": "autumn leaves on the ground",
    "wine glass": "a glass of wine",
}


def find_class_name(phrase):
    """Return None for an unknown or ambiguous phrase."""
    try:
        return CLASS_NAMES[MATCHER.find_class_id(phrase)]
    except LayoutError:
        return None


@pytest.mark.parametrize("name", PHRASES_BY_CLASS)
def test_class_matcher_resolves_common_phrases(name):
    phrases = PHRASES_BY_CLASS[name].split("; ")
    assert {phrase: find_class_name(phrase) for phrase in phrases} == dict.fromkeys(phrases, name)


def test_class_matcher_ignores_modifiers_and_prepositional_phrases():
    for name in (name for name in CLASS_NAMES if name and "-" not in name):
        assert find_class_name(f"a small {name} near a bench") == find_class_name(f"the {name} on a bed") == name


def test_class_matcher_never_selects_grammatical_object():
    subjects = {"dog": "dog", "woman": "person", "rabbit": None, "wizard": None, "bus": "bus", "zebras": "zebra"}
    relations = (
        "chases, nuzzles, ate, bit, sniffed, eating, is on, next to, close to, left of, inside, atop, astride, "
        "in front of, leans against, gently pushes, who has, bigger than, facing, and, leaves, ties, sat on"
    )
    cases = itertools.product(subjects.items(), relations.split(", "), ("", "a ", "the "))
    for (subject, name), relation, article in cases:
        for object_noun in ("cat", "red umbrella", "hot dog"):
            phrase = f"{article}{subject} {relation} {article}{object_noun}"
            assert find_class_name(phrase) in (name, None), phrase


@pytest.mark.parametrize(
    "phrase", ["a sea horse", "a corn dog", "a flower bed", "a pair of glasses", "on a bench", "dog nuzzle cat", "..."]
)
def test_class_matcher_rejects_partial_match(phrase):
    assert find_class_name(phrase) is None


@pytest.mark.parametrize("phrase", ["bus overtook car", "dog-chasing-cat", "dog + cat", "horse drawn carriage"])
def test_class_matcher_rejects_phrase_with_ambiguous_subject(phrase):
    assert find_class_name(phrase) is None


def test_class_matcher_prefers_class_name_to_synonym():
    matcher = ClassMatcher(["person", "man", "bike", "bicycle", "fish and chips"])
    expected_ids = {"a tall man": 1, "a lady": 0, "bikes": 2, "Fish and chips": 4}
    assert {phrase: matcher.find_class_id(phrase) for phrase in expected_ids} == expected_ids
