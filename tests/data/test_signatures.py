"""The keywords of the public functions, and what they return."""

import gc
import inspect

import numpy as np
import psutil
import pytest

import scoresteer as ss
from scoresteer.datamodules.image_set import ImageSet
from scoresteer.datamodules.samples.npz import Archive
from scoresteer.launch.cli.pack import pack as command
from scoresteer.settings.data import Data, Packing
from scoresteer.settings.model import Signature
from tests.data.helpers import picture, saved, write


class Place:
    """A path that is neither text nor a `Path`."""

    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return str(self.path)


@pytest.mark.parametrize(("function", "section"), [(ss.pack, Packing), (ss.ShardDataModule, Data)])
def test_every_setting_is_a_keyword_with_the_same_default(function, section):
    parameters = inspect.signature(function).parameters
    for name, field in section.model_fields.items():
        if not field.is_required() and name not in ("columns", "fields"):
            assert parameters[name].default == field.default
        assert name in parameters


@pytest.mark.parametrize("function", [ss.pack, ss.ShardDataModule, ss.ArrayDataModule, ss.Prompts])
def test_every_argument_is_documented(function):
    for name in inspect.signature(function).parameters:
        assert f"    {name}: " in function.__doc__


def test_the_command_has_every_option_of_pack():
    assert Packing.model_fields.keys() - inspect.signature(command).parameters.keys() == {"columns"}


def test_any_path_like_serves_and_the_result_shows_as_one_line(tmp_path):
    image = saved(picture())
    source = write(tmp_path / "source", {"cat/a.png": image, "dog/b.png": image, "dog/c.png": b"junk"})
    write(tmp_path, {"names.txt": "dog\ncat\n"})
    out = Place(tmp_path / "out")
    result = ss.pack(Place(source), out, classes=Place(tmp_path / "names.txt"))
    assert repr(result) == "<PackResult: 2 train samples of 24x32, in 2 classes; 1 skipped>"
    info = ss.ShardDataModule(out, validation=out).info
    assert (info.classes, info.validation_count) == (["dog", "cat"], 2)


def test_arrays_refuse_the_settings_of_images():
    with pytest.raises(ss.UserError, match=r"data\.flip is for shards of images"):
        ss.ArrayDataModule.from_settings(Data(path="a.npz", flip=True))


def test_prompts_take_their_shapes_from_the_model():
    signature = Signature(shape=(1, 8, 8), classes=("cat", "dog"), conditions=("label",))
    prompts = ss.Prompts(["cat"])
    prompts.describe(signature)
    assert Signature.of(prompts.info) == signature
    assert prompts.info.count == 1


def test_one_prompt_is_not_taken_for_its_letters():
    with pytest.raises(ss.UserError, match=r"Write \['a cat'\]"):
        ss.Prompts("a cat")


def test_an_archive_leaves_no_file_open(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, images=np.zeros((2, 4, 4), np.uint8), labels=[0, 1])

    def is_open():
        return any(file.path == str(path) for file in psutil.Process().open_files())

    archive = Archive(path)
    assert archive.array("labels").tolist() == [0, 1]
    assert not is_open()
    images = ImageSet(path)
    assert is_open()
    del images
    gc.collect()
    assert not is_open()
