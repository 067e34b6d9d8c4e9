"""The `sample` commands whose output is recorded in samples.npz, for the stored models beside this file.

Release 0.2.0 wrote that file, by `python tests/formats/samples.py`. The models' configs all say fp32.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from scoresteer.launch.cli import app

FOLDER = Path(__file__).absolute().parent
RECORDED = FOLDER / "samples.npz"

OF_BOTH_VERSIONS = [
    "transformer",
    "transformer --label blue",
    "transformer --scale 0",
    "transformer --sampler sde --steps 5",
    "unet",
    "unet --label green --scale 1.5 --sampler heun",
    "base --method classifier --guide classifier --scale 50",
    "base --method classifier --guide classifier --scale 50 --label blue",
    "lora",
    "lora --label blue --scale 2",
    "lora-export",
    "lora-export --label blue --strength 0.5",
    "adapter-export",
    "adapter-export --label blue --scale 2",
    "controlnet-export --control image.png",
    "controlnet-export --control image.png --label blue --scale 2",
    "ip-adapter-export --prompt-image image.png",
    "ip-adapter-export --prompt-image image.png --label blue --scale 2",
]
CASES = [
    *(("version-1", arguments) for arguments in OF_BOTH_VERSIONS),
    *(("version-2", arguments) for arguments in OF_BOTH_VERSIONS),
    ("version-2", "transformer --ema 0.1"),
    ("version-2", "draft"),
    ("version-2", "draft --label blue"),
]


def draw(version, arguments, scratch):
    """Return the (4, H, W, C) pixels of `scoresteer sample ARGUMENTS`, run in a copy of that version."""
    with contextlib.chdir(shutil.copytree(FOLDER / version, scratch / version)):
        ramp = np.linspace(0, 255, 8 * 8 * 3).reshape(8, 8, 3).astype(np.uint8)
        ramp[2:5, 3:7] = 255
        Image.fromarray(ramp).save("image.png")
        app(["sample", *arguments.split(), "--n", "4", "--seed", "7", "--out", "out"], standalone_mode=False)
        return np.stack([Image.open(path) for path in sorted(Path("out/images").iterdir())])


def record():
    samples = {}
    for version, arguments in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(SCORESTEER_CACHE=scratch, XDG_STATE_HOME=scratch)
            samples[f"{version}: {arguments}"] = draw(version, arguments, Path(scratch))
    np.savez_compressed(RECORDED, **samples)


if __name__ == "__main__":
    record()
