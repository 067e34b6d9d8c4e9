import json
import pickle
from pathlib import Path

import pytest
import torch
import webdataset as wds

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.datamodules.shards import scanning
from scoresteer.errors import UserError
from tests.data.helpers import batches, contents, picture, planar, saved, write, write_tar


def write_shard(path, seeds, sample=lambda n: {"png": saved(picture(n)), "cls": n % 3}):
    with wds.TarWriter(str(path)) as writer:
        for n in seeds:
            writer.write({"__key__": f"{n:09d}", **sample(n)})
    return path


def expected(seeds, names="012"):
    return sorted((names[n % 3], planar(picture(n))) for n in seeds)


def test_timm_layout_keeps_its_splits_apart(tmp_path):
    for name, seeds in {"train-00": range(5), "train-01": range(5, 8), "validation-00": [10, 11]}.items():
        write_shard(tmp_path / f"pets-{name}.tar", seeds)
    write(tmp_path, {"_info.json": "{}", "classes.txt": "x\ny\nz\n", "._pets-train-00.tar": "junk"})
    assert contents(tmp_path) == expected(range(8), "xyz")
    [batch] = ShardDataModule(tmp_path).val_dataloader()
    assert batch["label"].tolist() == [1, 2]


def test_patterns_and_a_validation_path_with_fewer_classes(tmp_path):
    for number, seeds in enumerate([range(3), range(3, 7), [8]]):
        write_shard(tmp_path / f"{number:03d}.tar", seeds)
    assert contents(tmp_path / "{000..001}.tar") == expected(range(7))
    assert contents(tmp_path / "*.tar") == expected([*range(7), 8])
    [batch] = ShardDataModule(tmp_path / "000.tar", validation=tmp_path / "002.tar").val_dataloader()
    assert batch["label"].tolist() == [2]
    with pytest.raises(UserError, match=r"003\.tar: it does not exist"):
        ShardDataModule(tmp_path / "{000..003}.tar")


def img2dataset(n):
    meta = {"caption": f"é {n}", "meta": {"kind": ["cat", "dog"][n % 2]}, "pose": [n, 1.5]}
    return {
        "jpg": saved(picture(n, 20 + n, 40 - n), "JPEG"),
        "txt": str(n),
        "json": json.dumps(meta).encode(),
    }


def test_img2dataset_layout_with_mixed_sizes_and_json_fields(tmp_path):
    write_shard(tmp_path / "00000.tar", range(6), img2dataset)
    write(tmp_path, {"00000.parquet": b"PAR1", "00000_stats.json": "{}"})
    with pytest.raises(UserError, match=r"data\.size"):
        ShardDataModule(tmp_path)
    data = ShardDataModule(tmp_path, size="8x16", fields={"label": "json:meta.kind", "vector": "json:pose"})
    [(x, condition)] = batches(data, 1)
    assert (x.shape[1:], data.info.classes) == ((3, 8, 16), ["cat", "dog"])
    assert condition["label"].equal(condition["vector"][:, 0].long() % 2)
    with pytest.raises(UserError, match=r"Set data\.fields\.label; members: jpg, json, txt"):
        ShardDataModule(tmp_path, size=8, fields={"label": "json:kind"})
    with pytest.raises(UserError, match="json:KEY"):
        ShardDataModule(tmp_path, size=8, fields={"label": "json"})


def test_shards_can_be_packed_again(tmp_path):
    (source := tmp_path / "source").mkdir()
    write_shard(source / "00000.tar", range(6), img2dataset)
    pack(source, tmp_path / "out", size=8, columns={"label": "json:meta.kind"})
    assert contents(tmp_path / "out") == contents(source, size=8, fields={"label": "json:meta.kind"})


def test_the_index_is_made_once_and_nothing_is_written_beside_the_data(tmp_path, monkeypatch):
    shard = write_shard(tmp_path / "a.tar", range(4))
    before = ShardDataModule(tmp_path).info
    assert list(tmp_path.iterdir()) == [shard]
    with monkeypatch.context() as patch:
        patch.delattr(scanning, "scan")
        assert ShardDataModule(tmp_path).info == before
    write_shard(shard, range(1, 5))
    assert ShardDataModule(tmp_path).info.fingerprint != before.fingerprint
    assert contents(tmp_path) == expected(range(1, 5))


def test_dotted_names_and_scattered_members(tmp_path):
    files = {"./d/a.v1.PNG": saved(picture(0)), "b.png": saved(picture(1)), "b.seg.png": saved(picture(5))}
    write_tar(tmp_path / "a.tar", files | {"./d/a.v1.cls": "0", "b.cls": "1\n", "README": "", "._b.png": "x"})
    assert contents(tmp_path) == expected(range(2))


def test_two_images_under_one_key_are_not_merged_silently(tmp_path):
    write_tar(tmp_path / "a.tar", {"img.v1.png": saved(picture(0)), "img.v2.png": saved(picture(1))})
    with pytest.raises(UserError, match=r"several images \(v1.png, v2.png\)"):
        ShardDataModule(tmp_path)
    data = ShardDataModule(tmp_path, fields={"image": "v2.png", "control": "v1.png"}, conditions=["control"])
    assert data.images(torch.tensor([0]))[0].numpy().tobytes() == planar(picture(1))
    control = data.conditions(torch.tensor([0]))["control"]
    assert ((control + 1) * 127.5).round().byte().numpy().tobytes() == planar(picture(0))


@pytest.mark.parametrize("damage", ["boundary", "inside", "header", "gzip", "empty"])
def test_a_damaged_tar_is_detected(tmp_path, damage):
    files = {f"{n}.png": saved(picture(n, 4, 4)) for n in range(4)}
    whole = write_tar(tmp_path / "a.tar", files, "w:gz" if damage == "gzip" else "w").read_bytes()
    cuts = {"boundary": whole[:2048], "inside": whole[:2600], "header": whole[:2048] + b"x" + whole[2049:]}
    (tmp_path / "a.tar").write_bytes((cuts | {"gzip": whole, "empty": b""})[damage])
    with pytest.raises(UserError, match=r"a\.tar is (truncated|not a whole, uncompressed)"):
        ShardDataModule(tmp_path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    pickled = pickle.dumps(Touch(tmp_path / "unpickled"))
    write_tar(tmp_path / "a.tar", {"0.png": saved(picture()), "0.pyd": pickled, "0.vector.npy": pickled})
    assert batches(ShardDataModule(tmp_path), 1)[0][1] is None
    with pytest.raises(UserError, match="No image"):
        ShardDataModule(tmp_path, fields={"image": "pyd"})
    assert not (tmp_path / "unpickled").exists()
