"""`scoresteer sample` as a function."""

import json

import numpy as np
import pytest
import torch

import scoresteer as ss
from scoresteer.jobs.sample_conditions import as_vector_words
from tests.support import CLASSES, cli, files_of, latest_result

KEYS = "model step scale convention n steps sampler interval seed method ema cell labels conditions"


def test_it_writes_what_the_command_writes(tiny_run, tmp_path):
    cli("sample", tiny_run.path, "--out", tmp_path / "command", "--n", 3, "--label", "blue", "--seed", 5)
    samples = ss.write_samples(tiny_run.path, tmp_path / "function", n=3, label="blue", seed=5)
    assert files_of(tmp_path / "function") == files_of(tmp_path / "command")
    assert list(json.loads((samples.folder / "samples.json").read_text())) == KEYS.split()
    assert samples.scale == latest_result(tiny_run).best.scale
    assert [path.name for path in samples.images] == ["000000.png", "000001.png", "000002.png"]
    assert samples._repr_png_() == (tmp_path / "function/sheet.png").read_bytes()


def test_a_model_in_memory_gives_the_same_images_and_is_left_as_it_was(tiny_run, tmp_path):
    model = ss.load(tiny_run.path).train()
    modes = []
    model.register_forward_hook(lambda module, inputs, output: modes.append(module.training))
    arguments = {"n": 3, "label": [2, 0], "scale": 2, "steps": 3}
    samples = ss.write_samples(model, tmp_path / "memory", **arguments)
    ss.write_samples(str(tiny_run.path), str(tmp_path / "named"), **arguments)
    assert files_of(tmp_path / "memory/images") == files_of(tmp_path / "named/images")
    assert len(samples.images) == 3
    assert samples.labels == [CLASSES[2], CLASSES[0]]
    assert set(modes) == {False}
    assert all(module.training for module in model.modules())


def test_a_model_in_memory_is_copied_to_another_device_and_not_moved(tiny_run, tmp_path):
    class SeenError(Exception):
        pass

    def stop(base, scale):
        raise SeenError(base.device.type)

    model = ss.load(tiny_run.path, device="cpu")
    with pytest.raises(SeenError, match="meta"):
        ss.write_samples(model, tmp_path, method=stop, device="meta")
    assert model.device.type == "cpu"


def test_a_reward_may_be_a_function(tiny_run, tmp_path):
    samples = ss.write_samples(
        tiny_run.path,
        tmp_path,
        n=2,
        method="smc",
        reward=lambda x: 0 * x.mean((1, 2, 3)),
        options={"particles": 4},
    )
    assert samples.figures["ess"] == pytest.approx(4)


def test_batches_of_a_rule_given_in_python_are_never_resumed(tiny_run, tmp_path):
    class Flat(ss.diffusion.Guided):
        value = -1.0
        calls_left = 1

        def __init__(self, base, scale):
            super().__init__(base)

        def forward(self, x, t, condition=None):
            Flat.calls_left -= 1
            if Flat.calls_left < 0:
                raise KeyboardInterrupt
            return torch.full_like(x, self.value)

    arguments = {"n": 2, "steps": 1, "batch_size": 1, "npz": True, "method": Flat}
    with pytest.raises(KeyboardInterrupt):
        ss.write_samples(tiny_run.path, tmp_path, **arguments)
    Flat.value = 1.0
    Flat.calls_left = 2
    ss.write_samples(tiny_run.path, tmp_path, **arguments)
    assert (np.load(tmp_path / "samples.npz")["arr_0"] == 255).all()


@pytest.mark.parametrize("vector", ["1.0,0.5", ["1.0,0.5"], [1, 0.5], [[1, 0.5]], torch.tensor([1, 0.5])])
def test_a_vector_may_be_text_or_numbers(vector):
    assert as_vector_words(vector) == ["1.0,0.5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n=0"),
        ({"scale": -1}, "at least 0"),
        ({"step": 4}, "need a saved model"),
        ({"ema": 0.1}, "length 0.1"),
        ({"label": 7}, "Unknown label"),
        ({"prompt": "a cat"}, "takes no --prompt"),
        ({"method": 3}, "A method is a name"),
    ],
)
def test_mistakes(tiny_run, tmp_path, arguments, message):
    with pytest.raises(ss.UserError, match=message):
        ss.write_samples(ss.load(tiny_run.path), tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
