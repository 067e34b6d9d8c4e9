import gzip
import json
import struct
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.sources.opening import open_source
from scoresteer.errors import UserError
from tests.data.helpers import contents, picture, planar, saved, write, write_tar

NAMES = ["cat/a.png", "cat/img.v1.PNG", "cat/img.v2.jpg", "chien é/my photo.png", "chien é/deep/ü.png"]
FILES = {name: saved(picture(seed)) for seed, name in enumerate(NAMES)}
LITTER = {"cat/._a.png": b"junk", "cat/Thumbs.db": b"junk", ".DS_Store": b"", "__MACOSX/cat/a.png": b"junk"}
EXPECTED = sorted((name.split("/")[0], planar(picture(seed))) for seed, name in enumerate(NAMES))


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


CONTAINERS = {
    "folder": lambda folder, files: write(folder / "source", files),
    "zip": lambda folder, files: write_zip(folder / "source.zip", files),
    "tar": lambda folder, files: write_tar(folder / "source.tar", files),
    "tgz": lambda folder, files: write_tar(folder / "source.tgz", files, "w:gz"),
    "xz": lambda folder, files: write_tar(folder / "source.tar.xz", files, "w:xz"),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("wrapper", ["", "./pets/"])
def test_class_folders_in_any_container(tmp_path, container, wrapper):
    files = {wrapper + unicodedata.normalize("NFD", name): data for name, data in (FILES | LITTER).items()}
    manifest = pack(CONTAINERS[container](tmp_path, files), tmp_path / "out")
    assert contents(tmp_path / "out") == EXPECTED
    assert (manifest.class_counts, manifest.skipped) == ([3, 2], {})


@pytest.mark.parametrize("container", ["zip", "tar", "tgz"])
def test_an_archive_writes_nothing_outside_out(tmp_path, container):
    (inner := tmp_path / "inner").mkdir()
    source = CONTAINERS[container](inner, {"../a.png": FILES["cat/a.png"], "../../b.png": FILES["cat/a.png"]})
    assert pack(source, inner / "out").splits["train"].count == 2
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("container", ["zip", "tar", "tgz"])
def test_a_truncated_archive_is_refused(tmp_path, container):
    source = CONTAINERS[container](tmp_path, FILES)
    source.write_bytes(source.read_bytes()[: 2048 if container == "tar" else -200])
    with pytest.raises(UserError, match=source.name):
        pack(source, tmp_path / "out")


def test_a_huge_member_of_a_compressed_tar_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("huge.png")
    member.size = 2**40
    (tmp_path / "a.tgz").write_bytes(gzip.compress(member.tobuf() + bytes(9999)))
    with pytest.raises(UserError, match=r"huge\.png in .* passes the limit"):
        open_source(tmp_path / "a.tgz")


def test_split_folders_are_not_classes(tmp_path):
    files = {f"{split}/{name}": data for split in ("train", "Val", "test") for name, data in FILES.items()}
    manifest = pack(write(tmp_path / "source", files), tmp_path / "out")
    assert manifest.classes == ["cat", "chien é"]
    assert {name: split.count for name, split in manifest.splits.items()} == {"train": 5, "validation": 5}


def test_a_validation_folder_adds_no_class(tmp_path):
    files = {f"train/{name}": data for name, data in FILES.items()} | {"val/images/a.png": FILES["cat/a.png"]}
    with pytest.raises(UserError, match="label 'images'"):
        pack(write(tmp_path / "source", files), tmp_path / "out")


def test_a_table_above_split_folders_keeps_the_splits(tmp_path):
    names = ["train/a.png", "train/b.png", "val/c.png", "test/d.png"]
    files = dict.fromkeys(names, FILES["cat/a.png"]) | {"metadata.csv": "\n".join(["file_name", *names])}
    manifest = pack(write(tmp_path / "source", files), tmp_path / "out")
    assert {name: split.count for name, split in manifest.splits.items()} == {"train": 2, "validation": 1}


def test_classes_of_one_name_stay_apart_when_repacked(tmp_path):
    source = write(tmp_path / "source", {f"{n}/a.png": FILES["cat/a.png"] for n in range(3)})
    pack(source, tmp_path / "once", classes=["crane", "hen", "crane"])
    twice = pack(tmp_path / "once", tmp_path / "twice")
    assert (twice.classes, twice.class_counts) == (["crane (0)", "hen", "crane (2)"], [1, 1, 1])


def test_numbered_folders_sort_by_number(tmp_path):
    source = write(tmp_path / "source", {f"{n}/a.png": FILES["cat/a.png"] for n in (10, 2, 1)})
    assert pack(source, tmp_path / "out").classes == ["1", "2", "10"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"cover.png": b""}, "cover.png lies beside the class folders"),
        ({"train/a.png": b"", "val/a.png": b"", "extra/a.png": b""}, "extra beside its split folders"),
        ({"notes.txt": b""}, "no images"),
        (FILES | {"classes.txt": "cat\nchien"}, "'chien é'.*Did you mean 'chien'"),
        (FILES | {"metadata.csv": "", "metadata.jsonl": ""}, "both list images"),
    ],
)
def test_an_ambiguous_folder_names_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        pack(write(tmp_path / "source", files), tmp_path / "out")


def described(source, **options):
    return [
        (item.image.read(), item.label, item.caption, item.vector.tolist())
        for item in open_source(source, **options).items
    ]


ROWS = [
    (FILES[NAMES[0]], "3", 'a cat, "asleep"', [0.5, 1.0]),
    (FILES[NAMES[3]], "10", "été; NA", [2.0, -3.0]),
]
CSV = (
    "file_name,label,caption,vector\n"
    'cat/a.png,3,"a cat, ""asleep""",0.5 1\n'
    'chien é/my photo.png,10,"été; NA",2 -3\n'
)
JSONL = "".join(
    json.dumps({"file_name": name, "label": int(label), "text": caption, "vector": vector}) + "\n\n"
    for name, (_, label, caption, vector) in zip(NAMES[::3], ROWS, strict=True)
)


def delimited(mark):
    return CSV.replace(", ", "\0").replace(",", mark).replace("\0", ", ")


TABLES = {
    "plain": CSV,
    "bom-crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": delimited(";"),
    "tabs": delimited("\t"),
    "spaces": delimited(", "),
    "empty-rows": "\n" + CSV.replace("\n", "\n,,,\n\n"),
    "title": "My pets, 2024\n\n" + CSV,
    "header-case": CSV.replace("file_name,label", "File Name,LABEL "),
    "trailing-delimiter": CSV.replace("\n", ",\n"),
    "backslashes": CSV.replace("/", "\\"),
    "float-labels": CSV.replace(",3,", ",3.0,"),
    "listed-vector": CSV.replace("0.5 1", '"[0.5, 1]"'),
    "decomposed-name": CSV.replace("chien é", unicodedata.normalize("NFD", "chien é")),
    "jsonl": "\ufeff" + JSONL,
}


@pytest.mark.parametrize("variant", TABLES)
def test_a_table_as_people_save_it(tmp_path, variant):
    name = "list.jsonl" if variant == "jsonl" else "list.CSV"
    assert described(write(tmp_path, FILES | {name: TABLES[variant]}) / name) == ROWS


@pytest.mark.parametrize("container", ["folder", "zip"])
def test_hugging_face_metadata_is_found(tmp_path, container):
    files = {f"train/{name}": data for name, data in (FILES | {"metadata.jsonl": JSONL}).items()}
    assert described(CONTAINERS[container](tmp_path, files)) == ROWS


def test_other_headers_can_be_named(tmp_path):
    table = write(tmp_path, FILES | {"list.csv": CSV.replace("file_name,label", "Photo,Breed")}) / "list.csv"
    assert described(table, columns={"image": "photo", "label": "Breed"}) == ROWS
    with pytest.raises(UserError, match="--column image=HEADER"):
        open_source(table)
    with pytest.raises(UserError, match="Did you mean 'breed'"):
        open_source(table, {"image": "photo", "label": "bread"})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,caption\na.png,a cat, asleep\n", "line 2: there are more cells"),
        ("file_name;vector\na.png;0,5\n", "line 2: the vector 0,5"),
        ("file_name,vector\na.png,1 2\nb.png,1\n", "line 3: vectors have both 1 and 2"),
        ("file_name,vector\na.png,nan\n", "line 2: the vector nan"),
        ('file_name,caption\na.png,"open\nb.png,next\n', "unexpected end"),
        ("file_name,label,Label\na.png,1,2\n", "two columns"),
        ("file_name,label\n,1\n", "line 2: it names no image"),
        ("file_name,label\na.png,1\nb.png,2\nTotal,3\n", "line 4: 'Total' is not an image file"),
        pytest.param("x" * 200_000, "no header line", id="one long line"),
        ("file_name,label\n", "no training samples"),
        (CSV.encode("cp1252"), "not UTF-8"),
        ('{"file_name": "a.png"}\n{"file_name"\n', "line 2"),
        ('{"file_name": "a.png", "label": [1, 2]}\n', "label must be one value"),
    ],
)
def test_an_ambiguous_table_names_the_line(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, {"list.csv": table}) / "list.csv")


def test_a_last_row_may_name_an_image_without_an_extension(tmp_path):
    write(tmp_path, {"a": saved(picture()), "list.csv": "file_name,label\na,cat\n"})
    assert pack(tmp_path / "list.csv", tmp_path / "out").class_counts == [1]


def test_a_file_name_with_a_nul_is_skipped(tmp_path):
    write(tmp_path, {"a.png": saved(picture()), "list.csv": "file_name\nb.png\0\na.png\n"})
    assert len(pack(tmp_path / "list.csv", tmp_path / "out").skipped) == 1


@pytest.mark.parametrize("typed", ["Cat", "cat.", "\uff43at", "dog"])
def test_labels_that_may_be_one_class_are_named(tmp_path, caplog, typed):
    write(tmp_path, {"a.png": saved(picture()), "list.csv": f"file_name,label\na.png,cat\na.png,{typed}\n"})
    assert pack(tmp_path / "list.csv", tmp_path / "out").classes == sorted(["cat", typed])
    assert (repr(typed) in caplog.text) == (typed != "dog")


def test_an_empty_class_list_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"classes\.txt is empty"):
        open_source(write(tmp_path, FILES | {"classes.txt": "\n"}))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


ARRAY = np.random.default_rng(0).integers(256, size=(6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_finds_its_labels_and_class_names(tmp_path, suffix):
    code = gzip.compress if suffix else bytes
    files = {f"a-images-idx3-ubyte{suffix}": code(idx(ARRAY[..., 0])), "a-labels-idx1-ubyte": idx(LABELS)}
    images = write(tmp_path, files | {"classes.txt": "\ufeff1\r\n2\r\n3\r\n\r\n"}) / next(iter(files))
    pack(images, tmp_path / "out")
    expected = sorted((str(y + 1), x.tobytes()) for x, y in zip(ARRAY[..., 0], LABELS, strict=True))
    assert contents(tmp_path / "out") == expected
    images.write_bytes(images.read_bytes()[:-9])
    with pytest.raises(UserError, match="not a whole IDX file"):
        open_source(images)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": ARRAY, "labels": LABELS},
        {"arr_0": ARRAY.transpose(0, 3, 1, 2), "arr_1": LABELS[:, None]},
        {"X_train": ARRAY.astype(int), "y_train": LABELS * 1.0, "X_test": ARRAY[:2]},
    ],
)
def test_npz_layouts(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    pack(tmp_path / "a.npz", tmp_path / "out")
    assert contents(tmp_path / "out") == sorted(
        (str(y), planar(x)) for x, y in zip(ARRAY, LABELS, strict=True)
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": ARRAY / 255}, "range is ambiguous"),
        ({"images": ARRAY, "labels": LABELS[1:]}, "6 images, 5 labels"),
        ({"images": ARRAY, "labels": np.eye(6)}, "one for each sample"),
        ({"images": ARRAY.reshape(6, -1)}, "has shape"),
        ({"pixels": ARRAY}, "--column image=KEY"),
        ({"images": np.array([{}], object)}, "pickled"),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        open_source(tmp_path / "a.npz")
