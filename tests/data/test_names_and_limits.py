import json
import os

import numpy as np
import pytest

import scoresteer as ss
from scoresteer import terminal
from scoresteer.datamodules.image_set import ImageSet
from scoresteer.errors import UserError
from scoresteer.settings.data import Data, Packing
from tests.data.helpers import batches, contents, numbered, picture, saved, write, write_tar
from tests.support import cli, train

ESCAPE = "\x1b[2Jcat"
SPELT = r"\x1b[2Jcat"
LATIN = os.fsdecode("café".encode("latin-1"))
IMAGE = saved(picture())


def test_printable_spells_out_controls_and_leaves_any_script_alone():
    spelt = terminal.printable("a\x1b\r\x9b\u202e\udce9\ud800\n")
    assert spelt == r"a\x1b\x0d\x9b\u202e\xe9\ud800" + "\n" == terminal.printable(spelt)
    assert terminal.printable("é 猫\t\u200c") == "é 猫\t\u200c"


@pytest.mark.parametrize(("name", "spelt"), [(ESCAPE, SPELT), (LATIN, r"caf\xe9")], ids=["escape", "latin-1"])
def test_odd_folders_and_files_pack_under_printable_names(tmp_path, caplog, name, spelt):
    files = {f"{name}/{name}.png": IMAGE, "dog/a.png": IMAGE, f"dog/{name}.png": b"broken"}
    source = write(tmp_path / "source", files)
    manifest = json.loads(cli("pack", source, "--out", tmp_path / "out", "--json"))
    assert manifest["classes"] == ImageSet(source).info.classes == [spelt, "dog"]
    assert (tmp_path / "out" / "classes.txt").read_text() == f"{spelt}\ndog\n"
    assert [label for label, _ in contents(tmp_path / "out")] == [spelt, "dog"]
    assert f"dog/{spelt}.png" in caplog.records[0].getMessage()


@pytest.mark.parametrize("name", [ESCAPE, LATIN], ids=["escape", "latin-1"])
def test_foreign_shards_bring_printable_names(tmp_path, caplog, name):
    files = {"a.png": IMAGE, "a.cls": ESCAPE, f"{name}.png": b"broken", f"{name}.cls": "dog"}
    write_tar(tmp_path / f"{name}.tar", files)
    for _ in range(2):  # The second time from the cache.
        data = ss.ShardDataModule(tmp_path)
        assert data.info.classes == [SPELT, "dog"]
    batches(data, 1)
    assert caplog.records[0].getMessage().isprintable()


def test_an_older_manifest_and_arrays_bring_printable_names(tmp_path):
    shards = numbered(tmp_path, 7)
    fingerprint = ss.ShardDataModule(shards).info.fingerprint
    manifest = json.loads((shards / "manifest.json").read_text())
    manifest["classes"][0] = ESCAPE
    (shards / "manifest.json").write_text(json.dumps(manifest))
    info = ss.ShardDataModule(shards).info
    assert (info.classes[0], info.fingerprint) == (SPELT, fingerprint)
    assert ss.pack(shards, tmp_path / "again", classes=manifest["classes"]).classes == info.classes
    np.savez(tmp_path / "a.npz", samples=[1.0, 2.0], labels=[ESCAPE, "dog"])
    assert ss.ArrayDataModule(tmp_path / "a.npz").info.classes == [SPELT, "dog"]


def test_a_tables_headers_and_cells_are_printable_in_messages(tmp_path, caplog):
    source = write(tmp_path, {"a.png": IMAGE, "a.csv": f"file,{ESCAPE}\na.png,1\n{ESCAPE}.png,2\n"})
    ss.pack(source / "a.csv", tmp_path / "out")
    assert [record.getMessage().isprintable() for record in caplog.records] == [True, True]


@pytest.mark.parametrize(
    ("section", "key"),
    [
        *((Data, key) for key in ("batch_size", "text_length", "workers", "cache_gb")),
        *((Packing, key) for key in ("text_length", "workers", "shard_mb", "seed")),
    ],
)
def test_an_absurd_setting_is_refused(section, key):
    values = {"path": "shards"} if section is Data else {}
    with pytest.raises(UserError, match=f"^{key}=.* less than"):
        section(**values, **{key: 10**20 if key == "seed" else 10**9})


def test_a_batch_beyond_the_machines_memory_is_refused(tiny_shards):
    with pytest.raises(UserError, match=r"more than this machine has. Lower data\.batch_size"):
        ss.ShardDataModule(tiny_shards, batch_size=10**6, size=4096).train_dataloader()


def test_channels_can_be_set_on_the_command_line(tiny_shards, tmp_path):
    run = train(tiny_shards, tmp_path / "run", "data.channels=1", "trainer.max_steps=1", "evaluation.every=0")
    assert run.describe()["signature"]["shape"] == [1, 8, 12]
    with pytest.raises(UserError, match=r"data\.channels=.*1 or 3"):
        train(tiny_shards, tmp_path / "other", "data.channels=2")
