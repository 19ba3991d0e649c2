import json

import numpy as np
import pytest
from conftest import box
from PIL import Image
from scripted import Scripted, Yielding, by_shade, picture

from constrained import (
    BudgetError,
    InputError,
    detect,
    export,
    load_detections,
    parse_boxes,
    pictures,
)
from constrained.pictures import open_picture


def test_each_picture_gets_its_own_boxes_in_pixels(tmp_path):
    picture(30).save(tmp_path / "a.png")
    images = [picture(10), np.asarray(picture(20)), tmp_path / "a.png"]
    found = detect(model := Scripted(by_shade), images, labels=["cat", "dog"], batch_size=2)
    assert [f.xyxy.tolist() for f in found] == [[[x, 10, x + 100, 60]] for x in (2, 4, 6)]
    assert all(f.labels == ["cat"] and f.scores[0] > 0.98 and not f.overruled[0] for f in found)
    assert model.prompts[0].endswith("description: cat</c>dog.")
    assert len(detect(model, images[0])) == len(detect(model, images[1])) == 1


def test_a_box_that_geometry_forced_is_a_problem_and_no_detection():
    [found] = detect(Scripted(box(500, 1, 20, 9) + box(1, 2, 3, 4)), [picture()], labels=["cat"])
    assert (len(found), found.labels) == (1, ["cat"])
    assert [problem.kind for problem in found.problems] == ["geometry"]


def test_a_box_with_no_label_is_a_problem_if_several_were_asked_for():
    [found] = detect(Scripted(box(1, 2, 3, 4)), [picture()], labels=["cat", "dog"])
    assert (len(found), [problem.kind for problem in found.problems]) == (0, ["label"])


def test_a_runaway_keeps_one_box():
    [found] = detect(Yielding(box(1, 2, 300, 400) * 10), [picture()], labels=["cat"])
    assert len(found) == 1
    assert {problem.kind for problem in found.problems} == {"runaway"}


def test_a_garbled_label_is_mended_and_marked():
    [found] = detect(Scripted(f"<ref>hoxse</ref>{box(1, 2, 3, 4)}"), [picture()], labels=["horse"])
    assert (found.labels, found.overruled.tolist()) == (["horse"], [True])


def test_a_task_for_one_phrase_asks_once_for_each():
    model = Scripted(lambda _, prompt: box(500, 500) if "cup" in prompt else "<box>None</box>")
    [found] = detect(model, [picture()], labels=["a {} hat", "cup"], task="point")
    assert model.prompts == ["Point to: a {} hat.", "Point to: cup."]
    assert (found.points.tolist(), found.point_labels) == ([[100, 50]], ["cup"])
    assert found.absent == ["a {} hat"]


def test_the_format_follows_the_model_and_its_resizing():
    model = Scripted('[{"bbox_2d": [10, 20, 30, 40], "label": "cat"}]')
    model.model_type = "qwen2_5_vl"
    assert detect(model, [picture()], labels=["cat"])[0].xyxy.tolist() == [[10, 20, 30, 40]]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"labels": ["a<null>"]}, InputError, "the model's tag <null>"),
        ({"labels": [""]}, InputError, "not empty"),
        ({"task": "phrase"}, InputError, "needs labels"),
        ({"task": "poem"}, InputError, "no task 'poem'"),
        ({"format": "paligemma"}, InputError, "needs labels or a prompt"),
        ({"max_tokens": 3}, BudgetError, "too small"),
        ({"mode": "fast"}, InputError, "drafts blocks"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        detect(Scripted(by_shade), [picture()], **settings)


def test_one_unreadable_picture_loses_no_other(tmp_path):
    with pytest.raises(InputError, match="No such file") as caught:
        detect(Scripted(by_shade), [picture(), tmp_path / "gone.png", picture()])
    assert [found and len(found) for found in caught.value.results] == [1, None, 1]


def test_pixels_are_those_of_the_upright_picture(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(size=(200, 100)).save(path := tmp_path / "turned.jpg", exif=exif)
    [found] = detect(Scripted(by_shade), [path])
    assert (found.size, found.xyxy.tolist()) == ((100, 200), [[0, 20, 50, 120]])
    assert found.draw(path).size == (100, 200)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 80, "png", 80),
        ("CMYK", (0, 0, 0, 175), "tiff", 80),
        ("RGBA", (0, 0, 0, 0), "png", 255),
        ("LA", (0, 128), "png", 127),
        ("I;16", 40_000, "png", 156),
        ("1", 1, "bmp", 255),
    ],
)
def test_kinds_of_picture(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (4, 4), colour).save(path := tmp_path / f"a.{suffix}")
    assert open_picture(path).getpixel((0, 0)) == (expected,) * 3


def test_an_oversized_picture_is_refused(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="limit of 100 pixels"):
        open_picture(picture())


ODD = '=猫 "x": \\ 😀'


@pytest.fixture
def results(tmp_path):
    texts = {
        "a.jpg": f"<ref>dog</ref>{box(100, 200, 500, 900)}<ref>{ODD}</ref>{box(0, 0, 1000, 1000)}",
        "b é.png": f"<ref>dog</ref>{box(5, 6)}{box(9, 9, 1, 1)}<ref>eel</ref><box>None</box>",
        "c.png": box(1, 1, 11, 21),
    }
    (tmp_path / "images").mkdir()
    for name in texts:
        picture(200).save(tmp_path / "images" / name)
    return {str(tmp_path / "images" / n): parse_boxes(t, size=(200, 100)) for n, t in texts.items()}


def test_json_lines_lose_nothing(results, tmp_path):
    export(results, path := tmp_path / "out.jsonl")
    assert repr(load_detections(path)) == repr(results)
    assert json.loads(path.read_text().splitlines()[0])["boxes"][0]["xyxy"] == [20, 20, 100, 90]
    with pytest.raises(InputError, match="already exists"):
        export(results, path, "coco")


def test_the_first_version_of_the_results_file_opens(request):
    [found] = load_detections(request.path.with_name("data") / "results-v1.jsonl").values()
    assert (found.xyxy.tolist(), found.labels) == ([[2, 10, 102, 60]], ["cat"])


def test_coco_loads_in_pycocotools(results, tmp_path):
    from pycocotools.coco import COCO

    export(results, path := tmp_path / "coco.json", "coco", keep_incomplete=True)
    coco = COCO(str(path))
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.jpg", "b é.png", "c.png"]
    assert [(coco.cats[a["category_id"]]["name"], a["bbox"]) for a in coco.anns.values()] == [
        ("dog", [20, 20, 80, 70]),
        (ODD, [0, 0, 200, 100]),
        ("object", pytest.approx([0.2, 0.1, 2, 2])),
    ]


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_exports_load_in_supervision(results, tmp_path, format):
    from supervision import DetectionDataset

    export(results, path := tmp_path / "out", format, keep_incomplete=True)
    parts = [path] if format == "coco" else [path / "labels", path / "data.yaml"]
    loaded = getattr(DetectionDataset, f"from_{format}")(*map(str, [tmp_path / "images", *parts]))
    for name, found in results.items():
        theirs, ours = loaded.annotations[name], found.to_supervision(loaded.classes)
        assert theirs.xyxy == pytest.approx(ours.xyxy, abs=1e-3)
        assert theirs.class_id.tolist() == ours.class_id.tolist()


def test_exports_refuse_what_would_be_lost(results, tmp_path):
    with pytest.raises(InputError, match="not among the classes"):
        export(results, tmp_path / "x", "yolo", classes=["dog"])
    twins = dict.fromkeys(["a.png", "a.jpg"], next(iter(results.values())))
    with pytest.raises(InputError, match="share the YOLO file"):
        export(twins, tmp_path / "x", "yolo")
    assert not (tmp_path / "x").exists()


def test_drawing_marks_the_box_and_leaves_the_picture_alone():
    image = picture(255, (400, 400))
    for label in "cat", "猫 قط\n\x00😀" * 30:
        found = parse_boxes(f"<ref>{label}</ref>{box(250, 250, 750, 750)}", size=image.size)
        drawn = found.draw(image)
        assert drawn.getpixel((300, 200)) != drawn.getpixel((200, 200)) == (255, 255, 255)
    assert image.getextrema()[0] == (255, 255)
    with pytest.raises(InputError, match="for a picture of"):
        found.draw(picture())
