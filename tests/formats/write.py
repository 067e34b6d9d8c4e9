"""Writes the fixtures of the installed release: python tests/formats/write.py tests/formats/version-N

Run it once, when a format version is released. What it wrote must open in every later release.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

import scoresteer as ss
from scoresteer.launch import config
from scoresteer.launch.cli import app
from scoresteer.records import copies

JOB = (
    "data.path=shards data.batch_size=8 optimizer.lr=1e-2 wandb.mode=disabled trainer.max_steps=8 "
    "trainer.precision=32-true trainer.log_every_n_steps=4 evaluation.every=0 ema.others=[0.1]"
)
GRID = "evaluation.every=8 evaluation.n=9 evaluation.steps=2 evaluation.scales=2,3"
COMMANDS = [
    f"train demo --out transformer {JOB} {GRID} model.transformer.width=16 model.transformer.depth=2 "
    "model.transformer.heads=2 model.transformer.expansion=0.5",
    f"train demo --out unet {JOB} {GRID} model.backbone=unet model.unet.widths=[8,8] model.unet.blocks=1",
    "export transformer --out base",
    f"train classifier --out classifier {JOB} base=base predictor.width=8",
    f"train lora --out lora {JOB} base=base lora.rank=2 lora.alpha=6",
    f"train adapter --out adapter {JOB} base=base adapter.width=4",
    f"train controlnet --out controlnet {JOB} base=base",
    f"train ip-adapter --out ip-adapter {JOB} base=base ip_adapter.encoder=encoder",
    *(f"export {task} --out {task}-export" for task in ("lora", "adapter", "controlnet", "ip-adapter")),
    f"train draft --out draft {JOB} base=base reward=mine.py:red lora.rank=2 finetuning.steps=2",
    f"train demo --out own {JOB} data.path=points.npz model.network=mine.py:Net",
    "export own --out own-model",
    f"train demo --out objective {JOB} task=mine.py:Decayed model.backbone=unet model.unet.widths=[8] "
    "model.unet.blocks=1 model.unet.attention=[]",
]
CODE = """import torch
from torch import nn

import scoresteer as ss


class Decayed(ss.ConditionalDSM):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.offset = nn.Parameter(torch.ones(3))

    def losses(self, model, x, condition, randomness):
        denoising = self.denoise(model, x, condition, randomness)
        return ss.Losses({"loss": denoising.loss + self.offset.square().sum()}, denoising.noise_fraction)


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x, u, condition):
        return super().forward(x)


def red(x):
    return x[:, 0].mean((1, 2))
"""
UNWANTED = ("adapter", "controlnet", "ip-adapter", "*/report.html", "*/.*.lock", "**/README.md", "arrays.npz")


def write_inputs():
    labels = np.arange(15) % 3
    images = np.random.default_rng(0).integers(0, 100, (15, 8, 8, 3)) + 150 * np.eye(3)[labels, None, None]
    np.savez("arrays.npz", images=images.astype(np.uint8), labels=labels)
    ss.pack("arrays.npz", "shards", classes=["red", "green", "blue"], validation=3, workers=0)
    np.savez("points.npz", samples=np.random.default_rng(0).normal(100, 3, (8, 2)))
    Path("mine.py").write_text(CODE)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, projection_dim=4, **sizes)
    transformers.CLIPVisionModelWithProjection(vision).save_pretrained("encoder")
    transformers.CLIPImageProcessor(size=8, crop_size=8).save_pretrained("encoder")


def outputs():
    """Inputs, and what each model and the data make of them."""
    pixels, labels = ss.ShardDataModule("shards").images(torch.arange(12))
    batch = next(iter(ss.ShardDataModule("shards", batch_size=8).train_dataloader()))
    x, t, label = torch.randn(3, 3, 8, 8), torch.tensor([0.2, 0.5, 0.9]), torch.tensor([2, -1, 0])
    found = {"x": x, "t": t, "label": label, "pixels": pixels, "labels": labels, "order": batch["index"]}
    found["classifier"] = ss.load("classifier", device="cpu")(x, t)
    for name in (
        "transformer",
        "unet",
        "base",
        "lora",
        "draft",
        "objective",
        *map(str, Path().glob("*-export")),
    ):
        model = ss.load(name, device="cpu")
        pictures = model.derive(x.tanh(), {}) if hasattr(model, "derive") else {}
        found[name] = model(x, t, {"label": label} | pictures)
    own = ss.load("own", device="cpu")
    found["own"] = own.decode(own(x[:, 0, 0, :2], t))
    return {name: value.contiguous() for name, value in found.items()}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    config._anchored = lambda key, value: value  # paths stay relative, so that the folder can move
    copies.home_of = lambda folder: {"path": folder.name, "inode": 0}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SCORESTEER_CACHE=folder, XDG_STATE_HOME=folder)
        write_inputs()
        for command in COMMANDS:
            app(command.split(), standalone_mode=False)
        safetensors.torch.save_file(outputs(), "outputs.safetensors")
    for path in (path for pattern in UNWANTED for path in Path().glob(pattern)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
