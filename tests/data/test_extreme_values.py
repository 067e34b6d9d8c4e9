import io

import numpy as np
import pytest

import scoresteer as ss
from scoresteer.errors import UserError
from tests.data.helpers import batches, picture, saved, write_tar
from tests.support import tiny_vae

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("value", [1e30, -1e300, -99999])
@pytest.mark.parametrize(
    ("name", "place", "message"),
    [
        ("samples", (17, 1, 3), "Sample 17 of"),
        ("samples", (slice(17, 20), 0), "Sample 17 of"),
        ("samples_val", (4, 0, 0), "Held-out sample 4 of"),
        ("vectors", (17, 2), "ample 17 "),
    ],
)
def test_a_wild_value_in_arrays_is_named_before_training(tmp_path, value, name, place, message):
    shapes = {"samples": (200, 2, 5), "vectors": (200, 3), "samples_val": (9, 2, 5), "vectors_val": (9, 3)}
    arrays = {key: RANDOM.normal(size=shape) for key, shape in shapes.items()}
    arrays[name][place] = value
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        ss.ArrayDataModule(tmp_path / "a.npz")


def test_large_units_heavy_tails_and_rare_events_are_data(tmp_path):
    count = 20_000
    rare = np.zeros(count)
    rare[:2] = [0.001, 99_999]
    columns = [
        1e30 * RANDOM.normal(size=count),
        RANDOM.standard_cauchy(count),
        RANDOM.lognormal(sigma=3, size=count),
        np.ones(count),
        rare,
    ]
    np.save(tmp_path / "a.npy", np.stack(columns, 1))
    assert ss.ArrayDataModule(tmp_path / "a.npy").info.count == count
    rare[7] = 1e30
    np.save(tmp_path / "a.npy", np.stack(columns, 1))
    with pytest.raises(UserError, match=r"Sample 7 .* coordinate 4"):
        ss.ArrayDataModule(tmp_path / "a.npy")


@pytest.mark.parametrize("coordinate", [31, 32, 69])
def test_a_wild_value_is_found_in_any_coordinate_of_wide_samples(tmp_path, coordinate):
    samples = RANDOM.normal(size=(50, 70))
    samples[7, coordinate] = 1e9
    np.save(tmp_path / "a.npy", samples)
    with pytest.raises(UserError, match=f"Sample 7 .* coordinate {coordinate} "):
        ss.ArrayDataModule(tmp_path / "a.npy")


def test_pack_names_and_skips_each_wild_vector(tmp_path):
    vectors = RANDOM.normal(size=(20, 3))
    vectors[[5, 6], 1] = 1e30
    np.savez(tmp_path / "a.npz", images=np.zeros((20, 4, 4), np.uint8), vectors=vectors)
    manifest = ss.pack(tmp_path / "a.npz", tmp_path / "out")
    assert sorted(manifest.skipped) == [f"sample {n} of {tmp_path / 'a.npz'}" for n in (5, 6)]
    assert manifest.splits["train"].count == 18


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_a_wild_vector_in_foreign_shards_is_named_and_replaced(tmp_path, caplog):
    files = {}
    for n in range(8):
        files |= {f"{n}.png": saved(picture(n)), f"{n}.vector.npy": npy([n, 1e30 if n == 5 else 0])}
    [(_, condition)] = batches(ss.ShardDataModule(write_tar(tmp_path / "a.tar", files), batch_size=8), 1)
    assert condition["vector"].max() == 7
    assert "5.png (sample 5)" in caplog.text
    assert "its vector holds 1e+30" in caplog.text


@pytest.mark.parametrize(("role", "value"), [("vector", np.float32(1e30)), ("latent", np.float16(6e4))])
def test_a_wild_value_in_packed_shards_is_named_and_replaced(tmp_path, caplog, role, value):
    np.savez(tmp_path / "a.npz", images=np.zeros((8, 4, 4, 3), np.uint8), vectors=np.ones((8, 2)))
    tiny_vae().save_pretrained(tmp_path / "vae")
    ss.pack(tmp_path / "a.npz", tmp_path / "out", autoencoder=str(tmp_path / "vae"))
    at, size = np.load(tmp_path / "out" / "train.index.npy")[role][3].item()
    with (tmp_path / "out" / "train-000000.tar").open("r+b") as file:
        file.seek(at + size - value.nbytes)
        file.write(value.tobytes())
    [(x, condition)] = batches(ss.ShardDataModule(tmp_path / "out", batch_size=8), 1)
    assert x.abs().max() < 100
    assert condition["vector"].max() == 1
    assert "(sample 3)" in caplog.text
    assert f"its {role} holds" in caplog.text
