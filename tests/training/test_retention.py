"""Which checkpoints outlive pruning."""

import pytest

from scoresteer.files import write_json
from scoresteer.records.run import Run
from tests.support import as_single_file, train

JOB = ["evaluation.every=0", "checkpoint={every: 2, keep: 1}"]


def extend(shards, out, steps, milestones=0):
    job = f"trainer.max_steps={steps}", f"checkpoint.milestones={milestones}"
    return train(shards, out, *JOB, *job)


@pytest.mark.parametrize(("milestones", "kept"), [(0, [3, 6, 12]), (5, [3, 6, 10, 12])])
def test_milestones_outlast_the_setting(tiny_shards, tmp_path, milestones, kept):
    extend(tiny_shards, tmp_path, 7, milestones=3)
    assert list(extend(tiny_shards, tmp_path, 12, milestones).checkpoints()) == kept


def test_milestones_of_an_earlier_release_are_known_by_their_own_config(tiny_shards, tmp_path):
    extend(tiny_shards, tmp_path, 4, milestones=3)
    run = train(tiny_shards, tmp_path, *JOB, "trainer.max_steps=5", "checkpoint.keep=9")
    for path in run.checkpoints().values():
        as_single_file(path)
    assert list(extend(tiny_shards, tmp_path, 8).checkpoints()) == [3, 8]


def test_a_checkpoint_that_became_a_milestone_later_stays_one(tiny_shards, tmp_path):
    for steps, milestones in [(4, 0), (6, 4), (7, 0)]:
        extend(tiny_shards, tmp_path, steps, milestones)
    assert list(extend(tiny_shards, tmp_path, 9).checkpoints()) == [4, 9]


def test_a_side_evaluation_neither_keeps_nor_drops_a_checkpoint(tiny_shards, run_copy):
    own = run_copy.results()[-1]
    for file in run_copy.evaluations.glob("step-*.json"):
        file.unlink()
    better = [cell.model_copy(update={"distance": 0.0}) for cell in own.cells]
    other_data = own.protocol.model_copy(update={"reference": "other"})
    of_other_data = own.model_copy(update={"step": 8, "protocol": other_data})
    of_another_model = own.model_copy(update={"step": 8, "model": "other", "cells": better})
    for result in (own, of_other_data, of_another_model):
        write_json(run_copy.evaluations / f"{result.name}.json", result.model_dump(mode="json"))
    assert len(run_copy.results()) == 3 and 8 in run_copy.checkpoints()
    assert list(extend(tiny_shards, run_copy.path, 14).checkpoints()) == [12, 14]


def test_a_checkpoint_that_another_process_has_removed_is_no_error(tiny_shards, run_copy, monkeypatch):
    listed = Run.checkpoints

    def with_one_that_is_gone(run):
        gone = {1: run.checkpoint(1)} if run.checkpoint(14).exists() else {}
        return gone | listed(run)

    monkeypatch.setattr(Run, "checkpoints", with_one_that_is_gone)
    assert extend(tiny_shards, run_copy.path, 14).read_status()["state"] == "finished"
