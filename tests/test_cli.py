import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from conftest import SMOLLM
from PIL import Image
from scripted import Scripted, by_shade, picture

import constrained
from constrained import Trie, load_detections
from constrained.boxes.journal import open_journal
from constrained.cli.main import main

NAMES = ["a.png", "b.PNG", "sub/a.png", "sub/猫 é.bmp", *(f"n{i}.png" for i in range(12))]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        assert main([*command.split(), *more]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(constrained, "load_model", lambda *_, **__: Scripted(by_shade), False)
    (tmp_path / "photos/sub").mkdir(parents=True)
    for i, name in enumerate(NAMES):
        picture(10 * i).save(tmp_path / "photos" / name)
    (tmp_path / "photos/notes.txt").write_text("not a picture")
    (tmp_path / "photos/._a.png").write_text("a resource fork")
    return tmp_path / "photos"


@pytest.fixture
def smol(smol_model, monkeypatch):
    monkeypatch.setattr(constrained, "load_model", lambda *_, **__: smol_model, False)
    return smol_model


def lines(path="out.jsonl"):
    return sorted(Path(path).read_bytes().splitlines())


def test_help_and_check_load_no_torch():
    code = (
        "import sys; from constrained.cli.main import main; "
        "main(['check', 'locate_anything', '<box><1><2></box>']); print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "the text is valid\nFalse\n"


def test_check_points_at_faults(run):
    Path("g.lark").write_bytes(b'\xef\xbb\xbfstart: "a"+\r\n')
    Path("text").write_bytes(b"aa\r\n")
    assert run("check g.lark") == "the grammar is valid\n"
    assert run("check g.lark --file text") == "the text is valid\n"
    assert "column 3: expected 'a' or the end" in run("check g.lark aab", status=1)
    assert "geometry" in run("check locate_anything <box><5><5><1><9></box>", status=1)
    Path("g.lark").write_text("start: a\n")
    assert "g.lark: line 1, column 8" in run("check g.lark", status=2)
    assert "cannot read gone.lark" in run("check gone.lark", status=2)


def test_generate(run, smol):
    command = f"generate --model {SMOLLM} --max-tokens 12"
    assert run(command, "--regex", "Paris|Rome", "The capital of France?") == "Paris\n"
    assert sorted(run(command, "--regex", "a|b", "--beams", "4", "Hi").split()) == ["a", "b"]
    record = json.loads(run(command, "--grammar", "json", "--json", "--seed", "1", "A list"))
    assert smol.vocabulary.decode(record["tokens"]) == record["text"]
    json.loads(record["text"])
    assert "top_p" in run(command, "--top-p", "2", "Hi", status=2)


def test_sample_resumes_and_the_trie_commands_need_no_model(run, smol, monkeypatch):
    command = "sample --model m --regex [01]{2} --max-tokens 3 --seed 0 -n 5 --trie"
    assert set(run(command, "t.json", "Bits").split()) <= {"00", "01", "10", "11"}
    run(command, "t.json", "--distinct", "Bits")
    saved = Path("t.json").read_bytes()
    assert "another prompt" in run(command, "t.json", "Other", status=2)
    assert Path("t.json").read_bytes() == saved
    monkeypatch.setattr(constrained, "load_model", None)
    assert "fully explored" in run("trie show t.json")
    assert len(run("trie replay t.json -n 7").split()) == 7
    run("trie merge t.json t.json -o both.json")
    run("trie export both.json -o gad.json")
    assert Trie.load("gad.json").mass_bounds == pytest.approx(Trie.load("t.json").mass_bounds)
    run("trie plot t.json -o t.png")
    assert Image.open("t.png").width > 300
    assert "already exists" in run("trie export t.json -o t.json", status=2)
    assert "not JSON" in run("trie show t.png", status=2)


def test_sample_saves_on_ctrl_c(run, smol):
    passes = []

    def interrupt(*_):
        passes.append(1)
        if len(passes) == 3:
            signal.raise_signal(signal.SIGINT)

    with smol.network.register_forward_hook(interrupt):
        error = run("sample --model m --regex [a-z]{30} --trie t.json Hi", status=130)
    assert "saved" in error
    assert len(Trie.load("t.json")) > 30


def test_one_picture_is_printed_and_drawn(run, photos):
    for _ in range(2):
        out = run("detect photos/b.PNG --model m --labels cat --draw b.png")
        assert out.splitlines()[1].split()[:5] == ["box", "2.0", "10.0", "102.0", "60.0"]
    assert Image.open("b.png").size == (200, 100)
    for target in "photos/b.PNG", "photos/a.png":
        assert "not a drawing" in run("detect photos/b.PNG --model m --draw", target, status=2)


def test_a_folder_job_resumes_from_any_byte(run, photos):
    command = "detect photos --model m --labels cat -o out.jsonl"
    run(command)
    found = load_detections("out.jsonl")
    assert [found[str(photos / name)].xyxy[0, 0] for name in NAMES] == list(range(0, 32, 2))
    whole, expected = Path("out.jsonl").read_bytes(), lines()
    first = whole.index(b"\n")
    for length in 0, 3, 200, first, first + 1, first + 5, len(whole) - 9, len(whole):
        Path("out.jsonl").write_bytes(whole[:length])
        run(command.replace("photos", "./photos/ photos/sub"))
        assert lines() == expected


def test_a_job_refuses_to_mix_or_to_overwrite(run, photos):
    run("detect photos --model m --labels cat -o out.jsonl")
    before = lines()
    error = run("detect photos --model m --labels dog -o out.jsonl", status=2)
    assert "labels was ['cat'] and is now ['dog']" in error
    assert lines() == before
    Path("list.jsonl").write_text('{"image": "photos/a.png"}')
    for path in "photos/notes.txt", "photos/a.png", "list.jsonl":
        before = lines(path)
        assert "not a result" in run("detect list.jsonl --model m -o", path, status=2)
        assert lines(path) == before
    with open_journal(Path("busy.jsonl"), {}):
        assert "another job" in run("detect photos --model m -o busy.jsonl", status=2)


def test_bad_pictures_are_recorded_and_can_be_retried(run, photos):
    (photos / "a.png").write_bytes((photos / "b.PNG").read_bytes()[:60])
    command = "detect photos --model m -o out.jsonl --draw photos/drawn"
    for _ in range(2):
        assert "16 pictures" in (error := run(command, status=1))
        assert "1 failed" in error
    picture().save(photos / "a.png")
    run(command, "--retry-failed")
    assert len(lines()) == len(load_detections("out.jsonl")) == 16
    assert len(list(photos.glob("drawn/**/*.jpg"))) == 16


def test_a_name_that_is_not_utf8(run, photos):
    picture().save(photos / os.fsdecode(b"caf\xe9.png"))
    for _ in range(2):
        run("detect photos --model m -o out.jsonl")
    assert len(lines()) == 17


def test_a_manifest_sets_labels_by_line(run, photos):
    entries = '"a.png"', "", '{"Image": "a.png", "labels": ["dog"], "id": 7}'
    (photos / "list.JSONL").write_text("\ufeff" + "\r\n".join(entries))
    for _ in range(2):
        run("detect photos/list.JSONL --model m --labels cat -o out.jsonl")
    records = {r["boxes"][0]["label"]: r.get("entry") for r in map(json.loads, lines())}
    assert (len(lines()), records) == (2, {"cat": None, "dog": {"labels": ["dog"], "id": 7}})
    Path("bad.jsonl").write_text('"a.png"\n{"image": "a.png", "labels": "dog"}')
    assert 'line 2: "labels" must be a list' in run("detect bad.jsonl --model m", status=2)


def test_an_edited_manifest_doubles_nothing(run, photos):
    command, manifest = "detect photos/list.jsonl --model m -o out.jsonl", photos / "list.jsonl"
    for note in 1, 2:
        manifest.write_text(json.dumps({"image": "a.png", "note": note}))
        run(command)
    manifest.write_text('{"image": "a.png", "labels": ["dog"]}')
    assert "with other settings" in run(command, status=2)
    assert len(lines()) == 1


def test_drawings_are_never_inputs_and_never_stop_a_job(run, photos):
    picture(size=(70_000, 2)).save(photos / "a.png")  # too wide for JPEG
    command = "detect photos --model m -o out.jsonl"
    run(command)
    assert "cannot write" in run(command, "--draw", "photos/sub", status=1)
    assert len(list(photos.glob("sub/**/*.jpg"))) == 15
    run(command)
    assert len(lines()) == 16


def test_a_damaged_results_file_is_refused_and_kept(run, photos):
    run("detect photos --model m -o out.jsonl")
    whole, path = Path("out.jsonl").read_bytes(), Path("bad.jsonl")
    path.write_bytes(damaged := whole.replace(b"\n", b"\r"))
    run("detect photos --model m -o bad.jsonl", status=2)
    assert path.read_bytes() == damaged
    for old, new in (b'"cat",', b"5,"), (b"[0.0,", b"[null,"), (b"[0.0,", b"[900,"):
        path.write_bytes(whole.replace(old, new))
        assert "damaged" in run("export bad.jsonl --coco coco.json", status=2)


def test_export_filters_and_keeps_equal_names_apart(run, photos):
    run("detect photos --model m -o out.jsonl")
    run("export out.jsonl --yolo yolo --coco coco.json --draw drawn")
    assert Path("yolo/labels/a.txt").read_text() == "0 0.250000 0.350000 0.500000 0.500000\n"
    assert Path("yolo/labels/sub/a.txt").read_text().startswith("0 0.27")
    run("export out.jsonl --max-area 0.2 --coco none.json")
    assert json.loads(Path("none.json").read_text())["annotations"] == []
    assert "already exists" in run("export out.jsonl --jsonl out.jsonl", status=2)


def load_mortal(flag, *_, **__):
    """A model whose process is killed the first time that it meets one of the pictures."""

    def script(shade, prompt):
        if shade == 90 and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return by_shade(shade, prompt)

    return Scripted(script)


def test_ray_gives_the_same_results_though_a_worker_is_killed(run, photos, monkeypatch):
    run("detect photos --model m --batch-size 2 -o out.jsonl")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(constrained, "load_model", partial(load_mortal, photos / "killed"))
    run("detect photos --model m --batch-size 2 -o ray.jsonl --ray 2")
    assert (photos / "killed").exists()
    assert lines("ray.jsonl") == lines()
