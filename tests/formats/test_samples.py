"""Stored models draw what they drew under release 0.2.0."""

from itertools import combinations

import numpy as np
import pytest

from tests.formats.samples import CASES, RECORDED, draw


def agree(found, recorded):
    """Another processor's rounding may tip a few pixels over to the next of the 256 levels."""
    difference = np.abs(found.astype(int) - recorded)
    return difference.max() <= 1 and difference.mean() < 0.02


@pytest.mark.parametrize(("version", "arguments"), CASES)
def test_the_sample_command_draws_the_recorded_images(version, arguments, tmp_path):
    with np.load(RECORDED) as recorded:
        assert agree(draw(version, arguments, tmp_path), recorded[f"{version}: {arguments}"])


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_the_recorded_images_tell_the_commands_apart(version):
    with np.load(RECORDED) as recorded:
        images = {arguments: recorded[f"{version}: {arguments}"] for of, arguments in CASES if of == version}
    alike = [(one, other) for one, other in combinations(images, 2) if agree(images[one], images[other])]
    assert alike == [("lora", "lora-export")]
