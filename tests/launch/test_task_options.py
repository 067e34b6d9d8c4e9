"""A task that declares its own settings, which are given under `objective`."""

import pytest

import scoresteer as ss
from scoresteer.models.tasks import TASKS
from scoresteer.models.tasks.dsm import DSM
from scoresteer.settings.config import Config
from scoresteer.settings.section import Positive, Section
from tests.support import train

SHORT = ["task=weighted", "trainer.max_steps=1", "evaluation.every=0"]


class Weights(Section):
    weight: Positive = 1.0
    power: int = 2


@pytest.fixture(autouse=True)
def received(monkeypatch):
    """Registers the task, and lists the settings with which it has made an objective."""
    settings = []

    class Weighted(DSM):
        options = Weights

        def objective(self, model, reward):
            settings.append(self.own_settings)
            return super().objective(model, reward)

    monkeypatch.setitem(TASKS, "weighted", Weighted)
    return settings


def test_they_reach_the_task_and_are_stored_with_their_defaults(tiny_shards, tmp_path, received):
    run = train(tiny_shards, tmp_path / "run", *SHORT, "objective.weight=0.5")
    assert received == [Weights(weight=0.5)]
    assert run.describe()["config"]["objective"] == {"weight": 0.5, "power": 2}
    assert ss.load(run.path).shape == (3, 8, 12)
    with pytest.raises(ss.UserError, match=r"objective\.weight"):
        train(tiny_shards, run.path, *SHORT, "objective.weight=0.25")


@pytest.mark.parametrize(("key", "value"), [("wieght", 1), ("weight", -1)])
def test_a_mistake_is_refused_by_its_key(tiny_shards, tmp_path, key, value):
    with pytest.raises(ss.UserError, match=key):
        train(tiny_shards, tmp_path / "run", *SHORT, f"objective.{key}={value}")
    assert not (tmp_path / "run").exists()
    task = TASKS["weighted"](Config(objective={key: value}))
    with pytest.raises(ss.UserError, match=rf"objective\.{key}"):
        _ = task.own_settings
