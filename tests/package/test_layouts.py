"""Folders and tables as people keep them give the clean layout's splits, or a refusal that says what to change."""

import csv
import json
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import export
import linear_eval

from helpers import call, garments, refusal, run, save_image, write_table
from package_helpers import load, names

ITEMS = [(label, "train" if i < 4 else "test", f"{10 * c + i:03}") for c, label in enumerate("abc") for i in range(6)]
CLEAN = {part: {name: label for label, where, name in ITEMS if where == part} for part in ("train", "test")}


def write(root, paths):
    """Each file has a colour of its own."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), zlib.crc32(path.encode()) % 2**24).save(root / path, format="png")
    return root


def lay_out(root, train, test=None, more=()):
    patterns = {"train": train, "test": test or train}
    paths = [patterns[part].format(part=part, c=label, C=label.upper()) + f"/{name}.png" for label, part, name in ITEMS]
    return str(write(root, [*paths, *more]))


def understood(dataset):
    """{split: {the file's stem: its class}}, for the labelled files."""
    return {
        part: {Path(file).stem: dataset.classes[label] for file, label in zip(names(items), items.labels, strict=True)}
        for part, items in [("train", dataset.train.labelled()), ("test", dataset.test.labelled())]
    }


@pytest.mark.parametrize(
    ("train", "test", "more"),
    [
        ("{part}/{c}", None, []),
        ("clothes/v2/{part}/{c}", None, ["preview.png"]),
        ("seg_{part}/{c}", None, ["seg_pred/1.png"]),
        ("seg_{part}/seg_{part}/{c}", None, []),
        ("{part}/images/{c}", None, []),
        ("train/{c}", "eval/{c}", []),
        ("Training Set/{c}", "TestImages/{c}", []),
        ("trainset/{c}", "val2017/{c}", []),
        ("{c}/{part}", None, []),
        ("train/{c}", "test/{C}", []),
        ("train/{c}", "valid/{c}", ["test/unknown/1.png"]),
        ("train/{c}", "valid/{c}", ["test/x/1.png", "test/y/1.png"]),
        ("train/{c}", "test/{c}", ["val/1.png"]),
    ],
)
def test_it_is_read_as_the_clean_layout(train, test, more, tmp_path, capsys):
    dataset = load(lay_out(tmp_path, train, test, more))
    assert understood(dataset) == CLEAN and "holding out" not in capsys.readouterr().err
    assert not any(file.startswith(("test", "val")) for file in names(dataset.train))


@pytest.mark.parametrize(
    ("train", "test", "more", "named"),
    [
        ("train/{c}", "other/{c}", [], "train looks like a split"),
        ("seg_train/{c}", "seg_other/{c}", [], "seg_train looks like a split"),
        ("{c}", "test", [], "test looks like a split"),
        ("IMAGES", "Validation_Images", [], "Validation_Images looks like a split"),
        ("val/{c}", "test/{c}", [], "test looks like a split"),
        ("train/{c}", "test/{c}s", [], "test has as, bs, cs, and training has a, b, c"),
        (
            "train/{c}",
            "test/{c}",
            ["train/cats/1.png", "test/cat/1.png"],
            "only test has cat, and only training has cats",
        ),
        ("north/{part}/{c}", None, ["south/train/a/1.png"], "north holds splits"),
        ("{c}/{part}", None, ["d/1.png"], "a holds splits"),
        ("{part}/{c}", None, ["train2/a/1.png"], "train, train2 are all training splits"),
    ],
)
def test_a_doubtful_layout_is_refused_and_never_scored(train, test, more, named, checkpoint, tmp_path):
    folder = lay_out(tmp_path, train, test, more)
    assert named in (message := refusal(call, linear_eval, checkpoint, "--data", folder)) and "rename" in message
    assert not load(folder, holdout=0).classes  # it can still be pre-trained on


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("valid", "invalid"), ("freight_train", "toy_train"), ("bus", "train", "test_tube")]
)
def test_classes_may_sound_like_splits(classes, tmp_path):
    assert load(write(tmp_path, [f"{name}/1.png" for name in classes])).classes == sorted(classes)


def test_it_says_how_it_read_the_data(tmp_path, capsys):
    folder = lay_out(tmp_path, "train/{c}", "val", ["unlabelled/1.png", "notes.txt"])
    load(folder)
    said = capsys.readouterr().err
    assert "10 to train on, 1 of them unlabelled, and 3 to test on (held out)" in said
    assert "3 classes (training + test): a 3 + 1, b 3 + 1, c 3 + 1" in said
    assert "left out: val (6 files), which has no classes" in said and "(1 .txt)" in said


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{c}/{i}.jpg", "{c}/{i}.png"), ("{c}/{i}.png", "{c}/{i}_mask.png"), ("images/{c}{i}.png", "masks/{c}{i}.png")],
)
def test_masks_are_refused_and_photos_in_their_place_are_not(image, mask, tmp_path):
    for kind, second in ("masks", lambda x: (x > 99).astype("u1") * 255), ("photos", np.fliplr):
        for c in 4, 8:
            for i, pixels in enumerate(garments(c)[:5]):
                save_image(tmp_path / kind / image.format(c=c, i=i), pixels)
                save_image(tmp_path / kind / mask.format(c=c, i=i), second(pixels))
    assert "masks" in refusal(load, tmp_path / "masks").removeprefix(f"in {tmp_path / 'masks'}")
    dataset = load(tmp_path / "photos")
    assert len(dataset.train) + len(dataset.test) == 20


@pytest.mark.parametrize("name", ["metadata.csv", "_classes.csv"])
def test_a_table_in_each_split_gives_the_labels(name, tmp_path):
    lay_out(tmp_path, "{part}")
    for part in "train", "test":
        rows = [(f"{file}.png", label) for label, where, file in ITEMS if where == part]
        if name == "metadata.csv":
            write_table(tmp_path / part / name, "file_name,label", rows)
        else:
            write_table(
                tmp_path / part / name, "filename, a, b, c", [(f, *(int(c == x) for x in "abc")) for f, c in rows]
            )
    assert understood(load(tmp_path)) == CLEAN


def test_a_file_with_two_classes_is_refused_and_captions_are_no_labels(tmp_path):
    write(tmp_path, ["1.png", "2.png"])
    write_table(tmp_path / "metadata.csv", "file_name,text", [("1.png", "a cat")])
    assert not load(tmp_path).classes
    write_table(tmp_path / "_classes.csv", "filename,a,b", [("1.png", 1, 0), ("2.png", 1, 1)])
    assert "line 3" in refusal(load, tmp_path)


@pytest.fixture
def table(tmp_path):
    """Writes a label table beside the images, and returns its path."""
    write(tmp_path, [f"images/{name}.png" for *_, name in ITEMS])

    def write_table(
        header="path,label,split", row="images/{name}.png,{label},{part}", end="\n", below="", code="utf-8"
    ):
        rows = [
            row.format(name=name, label=label, part=part, n=int(name), P=part.upper(), odd=int(name) % 2)
            for label, part, name in ITEMS
        ]
        (tmp_path / "labels.csv").write_bytes((end.join([header, *rows]) + end + below).encode(code))
        return str(tmp_path / "labels.csv")

    return write_table


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"header": "id;class;split", "row": "{name};{label};{part}", "end": "\r\n", "code": "utf-8-sig"},
        {"header": "FILE\tLabel\tSplit", "row": "{name}.PNG\t{label}\t{P}", "end": "\r"},
        {"header": " File Name , label, split ", "row": " images\\{name}.png , {label}, {part} "},
        {"header": '"image","class","split"', "row": '"./images/{name}","{label}","{part}"'},
        {"header": "Labels; of the garments, 2024\n\npath,label,split", "below": ",,\n\n  \npath,label,split\n"},
        {"header": 'sep=;\n"A title";;\n;;\npath;label;split', "row": "images/{name}.png;{label};{part}\n;;"},
        {"header": ",id,note,label,split,,", "row": '7,{n},"a; b, c\nd",{label},{part},,'},  # and no leading zeros
        {"header": "id,image_path,label,split", "row": "{n}1,images/{name}.png,{label},{part}"},
        {"header": "filepath,label,split", "row": "/data/project/images/{name}.png,{label},{part}"},
        {"header": "file_name,label,split", "row": "D:\\scans\\{name}.png,{label},{part}"},
        {"header": "id,split,path,label", "row": "7,{part},images/{name}.png,{label}", "below": "8,train,000.png,a"},
    ],
    ids=str,
)
def test_a_table_as_people_save_it(form, table):
    assert understood(load(table(**form))) == CLEAN


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({"code": "utf-16"}, "CSV UTF-8"),
        ({"header": "image,kind,split"}, "no header with a file column"),
        ({"header": "image_name,target,split"}, "but image_name, target, split: add --columns"),
        ({"header": "id,photo,label", "row": "{n},images/{name}.png,{label}"}, "add --columns path=photo"),
        ({"header": "path,label,Patient ID", "row": "{name},{label},{label}{odd}"}, "--columns group=patientid"),
        ({"header": "path,label,group", "row": "{name},{label},", "below": "extra,a,g"}, "line 2, has no group"),
        ({"header": "path,label,label"}, "two columns called label"),
        ({"below": "images/000.png,b,train"}, "images/000.png (lines 2 and 20)"),
        ({"below": "images/000.png,a,b,train"}, "line 20, has more cells"),
        ({"below": 'images/000.png,"a,train\n'}, "quotation marks"),
        ({"below": "extra.png,A,train"}, "A (line 20) and a (line 2)"),
        ({"below": "extra.png,N/A,train"}, "is N/A a class"),
        ({"below": "extra.png,a,fold1"}, "line 20: the split is fold1"),
        ({"below": "extra.png,a,"}, "line 20: the split is empty"),
        ({"row": "{name},{label},{part}", "below": "twice,a,train"}, "could be x/twice.png, y/twice.png"),
        ({"row": "elsewhere/{name}.png,{label},{part}"}, "elsewhere/000.png (line 2)"),
        (
            {"header": "path,label,split,group", "row": "{name},{label},{part},{label}"},
            "groups a, b, c both in training",
        ),
    ],
    ids=str,
)
def test_a_table_that_could_be_misread_is_refused(form, named, table, tmp_path):
    write(tmp_path, ["extra.png", "x/twice.png", "y/twice.png"])
    assert named in refusal(load, table(**form))


def test_a_missing_file_is_named_and_an_empty_class_is_unlabelled(table, tmp_path, capsys):
    write(tmp_path, ["extra.png", "not-in-the-table.png"])
    dataset = load(table(below="gone.png,a,train\nextra.png,,\n"))
    assert understood(dataset) == CLEAN and len(dataset.train) == 13
    assert "gone.png (line 20)" in capsys.readouterr().err


def test_a_missing_file_is_not_replaced_by_its_namesake(table, tmp_path, capsys):
    write(tmp_path, ["masks/gone.png"])
    assert understood(load(table(below="gone.png,a,train"))) == CLEAN
    assert "gone.png (line 20)" in capsys.readouterr().err


def test_columns_names_a_tables_own_headings_in_every_command(table, tmp_path, evaluate):
    path = table(header="Image Name,target,fold,patient", row="{name},{label},{part},{n}")
    words = ["--columns", "path=Image Name", "label=target", "split=fold", "group="]
    run("simclr", path, tmp_path / "run", "--batch-size", 4, *words)
    for more in [], ["--data", path, *words]:
        assert evaluate(tmp_path / "run", "--mode", "knn", *more)["n_test"] == 6
    call(export, tmp_path / "run", "--embeddings", tmp_path / "e.npz", "--data", path, *words[:2])
    assert len(np.load(tmp_path / "e.npz")["paths"]) == 18
    assert "no column site" in refusal(call, linear_eval, tmp_path / "run", *words[:4], "group=site")
    assert "path=" in refusal(call, linear_eval, tmp_path / "run", "--columns", "file=name")


def test_a_long_table_without_a_header_is_refused_from_its_first_lines(tmp_path, monkeypatch):
    sniffed, sniff = [], csv.Sniffer.sniff
    monkeypatch.setattr(csv.Sniffer, "sniff", lambda *given: sniffed.append(1) or sniff(*given))
    path = write_table(tmp_path / "t.csv", "name,target", [(i, "a") for i in range(5000)])
    assert "name, target" in refusal(load, path) and len(sniffed) <= 100


@pytest.mark.parametrize("heading", ["group", "group_id"])
def test_a_group_stays_on_one_side(heading, tmp_path):
    rows = [(f"{patient}-{i}", "ab"[(patient + i // 3) % 2], patient) for patient in range(10) for i in range(4)]
    write(tmp_path, [f"{name}.png" for name, *_ in rows])
    (tmp_path / "t.csv").write_text(f"id,label,{heading}\n" + "".join(f"{n},{c},{g}\n" for n, c, g in rows))
    dataset = load(tmp_path / "t.csv")
    trained, tested = ({file.split("-")[0] for file in names(split)} for split in (dataset.train, dataset.test))
    assert len(tested) == 2 and not trained & tested and set(dataset.test.labels.tolist()) == {0, 1}


@pytest.mark.slow
def test_a_table_works_in_every_command(table, tmp_path, capsys):
    path = table()
    run("simclr", path, tmp_path / "run", "--batch-size", 4, "--eval-every", 1)
    run("simclr", tmp_path / "images", tmp_path / "other", "--batch-size", 4, "--eval-data", path)
    call(export, tmp_path / "run", "--embeddings", tmp_path / "e.npz", "--data", path)
    assert "18 of 18 files" in capsys.readouterr().out
    call(linear_eval, tmp_path / "run", "--json")
    result = json.loads(capsys.readouterr().out)
    assert (result["n_train"], result["n_test"]) == (12, 6)


def test_a_table_among_the_files_loses_neither_its_groups_nor_its_split(tmp_path):
    rows = [(f"{'ab'[i // 4 % 2]}/{i // 4}-{i}.png", i // 4) for i in range(40)]
    write(tmp_path, [file for file, _ in rows])
    write_table(tmp_path / "metadata.csv", "file_name,group", rows)
    assert sorted(Counter(file[:3] for file in names(load(tmp_path).test)).values()) == [4, 4]
    parts = "test", "train"
    write_table(tmp_path / "metadata.csv", "file_name,label,split", [(file, file[0], parts[i > 2]) for file, i in rows])
    assert sorted(names(load(tmp_path).test)) == sorted(file for file, i in rows if i <= 2)


def test_only_roboflows_own_word_means_no_class(tmp_path):
    write(tmp_path, ["1.png", "2.png", "3.png"])
    rows = [("1.png", 1, 0, 0), ("2.png", 0, 1, 0), ("3.png", 0, 0, 1)]
    write_table(tmp_path / "_classes.csv", "filename,can,Unlabeled,Unlabeled bottle", rows)
    assert load(tmp_path, holdout=0).classes == ["Unlabeled bottle", "can"]
