"""The user's own modules that a rule, a reward or a network imports."""

import importlib
import sys
import time

import pytest
import torch

import scoresteer as ss
from scoresteer.models.loading import Opened
from scoresteer.models.steering import steerings, sweep_of
from scoresteer.networks import Model, imports
from scoresteer.networks.identity import model_digest
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.model import Architecture, Signature
from scoresteer.trusted import trust

CODE = """
import torch
from amounts import GAIN

def rule(base, scale):
    return base

def reward(x):
    return GAIN * x[:, 0]

def network():
    return torch.nn.Identity()
"""


@pytest.fixture(params=["rule", "reward", "network"])
def digest(request, tmp_path, mixture):
    """Returns the hash that results would record of a file that imports `amounts`."""
    (tmp_path / "mine.py").write_text(f"{CODE}# {tmp_path}")  # so that no other test has loaded it
    code = f"{tmp_path}/mine.py:{request.param}"

    def of_rule():
        return steerings(code)[0].identity["digest"]

    def of_reward():
        [how] = steerings("importance", code)
        return sweep_of(Opened(mixture()), how, Sampling(), torch.device("cpu")).method["digest"]

    def of_network():
        return model_digest(Model(Architecture(network=code, digest=trust(code)), Signature(shape=(2,))))

    yield {"rule": of_rule, "reward": of_reward, "network": of_network}[request.param]
    sys.modules.pop("amounts", None)


@pytest.fixture
def amounts(tmp_path, monkeypatch):
    """The file of a module that this process has imported, as a notebook's first cell would."""
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "amounts.py"
    path.write_text("GAIN = 1")
    importlib.import_module("amounts")
    return path


def in_a_new_process(digest, monkeypatch):
    del sys.modules["amounts"]
    monkeypatch.setattr(imports, "_first_read", {})
    return digest()


def test_old_code_is_not_recorded_under_the_hash_of_an_edit(digest, amounts, monkeypatch, caplog):
    amounts.write_text("GAIN = -20")
    recorded = digest()
    assert "amounts.py has changed" in caplog.text
    assert recorded != in_a_new_process(digest, monkeypatch)


def test_a_module_that_is_older_than_the_process_keeps_its_hash(digest, amounts, monkeypatch):
    monkeypatch.setattr(imports, "STARTED", time.time())
    recorded = digest()
    assert recorded == in_a_new_process(digest, monkeypatch)


def test_a_module_that_is_not_on_the_path_is_named(digest, tmp_path):
    (tmp_path / "amounts.py").write_text("GAIN = 1")
    with pytest.raises(ss.UserError, match=r"mine\.py imports amounts, .* PYTHONPATH"):
        digest()
