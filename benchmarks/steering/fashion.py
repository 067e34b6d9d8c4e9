"""Every way to steer an unconditional Fashion-MNIST model toward a class, beside CFG, in one table.

    python -m benchmarks.steering.fashion FOLDER [--data SHARDS] [--n N]

It trains or resumes, in FOLDER: `base`, `conditional` (for CFG), `classifier`, `predictor` and `h`. Features
come from the evaluation's own classifier, which guides no method. Diversity is their variance within a class,
over that of real images. Calls count the denoiser's forward passes per image.
"""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.common import scoresteer
from scoresteer.diffusion.batches import fitting_batch
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import reference
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.models.data import open_data
from scoresteer.models.loading import open_model
from scoresteer.models.steering import steerings, sweep_of
from scoresteer.pixels import to_pixels
from scoresteer.settings.data import BUNDLED, Data
from scoresteer.settings.evaluation import Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLASSIFIER = {"method": "classifier", "guide": "classifier"}
REWARD = {"reward": "predictor"}
UNIVERSAL = {
    "method": "universal",
    "guide": "predictor",
    "normalize": True,
    "backward_steps": 1,
    "repeats": 2,
}
# name: (scale, the method and its options, the sampler). Chosen on seed 0; the table is of seed 1.
ROWS = {
    "CFG (conditional model)": (1.5, None, "multistep"),
    "no steering": (0, CLASSIFIER, "multistep"),
    "classifier guidance": (3, CLASSIFIER, "multistep"),
    "universal guidance": (0.25, UNIVERSAL, "ddim"),
    "reward gradient": (0.25, REWARD | {"method": "reward-gradient", "normalize": True}, "sde"),
    "SMC, 12 particles": (5, REWARD | {"method": "smc", "particles": 12}, "sde"),
    "SMC, 5 guided particles": (8, REWARD | {"method": "smc", "proposal": "guided", "particles": 5}, "sde"),
    "Doob, Monte Carlo h": (
        8,
        REWARD | {"method": "doob", "rollouts": 8, "rollout_steps": 2, "starts": 1},
        "sde",
    ),
    "Doob, learned h": (2, {"method": "doob", "guide": "h"}, "sde"),
}


def train_all(folder: Path, data: str) -> None:
    base = f"base={folder / 'base'}"
    jobs = {
        "base": ["demo", "data.conditions=[]"],
        "conditional": ["demo"],
        "classifier": ["classifier", base],
        "predictor": ["predictor", base],
        "h": ["learned-h", base, f"reward={folder / 'predictor'}", "h.labels=all"],
    }
    for name, job in jobs.items():
        keys = [f"data.path={data}", "evaluation.every=0", "wandb.mode=disabled", "--out", folder / name]
        scoresteer("train", *job, *keys)


def draw(
    folder: Path, label: torch.Tensor, scale: float, method: dict | None, sampling: dict
) -> tuple[torch.Tensor, float, float]:
    """Return images of these labels, the denoiser's calls for each, and the processor seconds in all."""
    opened = open_model(folder / ("base" if method else "conditional"), None, DEVICE)
    paths = {key: str(folder / value) for key, value in (method or {}).items() if key in ("guide", "reward")}
    options = {key: value for key, value in (method or {}).items() if key not in ("method", *paths)}
    [how] = steerings(method["method"] if method else None, options=options, **paths)
    sweep = sweep_of(opened, how, Sampling(**{"steps": 16} | sampling), DEVICE)
    calls = []
    opened.model.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    start = time.process_time()
    batches = torch.arange(len(label)).split(fitting_batch(opened.model))
    images = torch.cat([to_pixels(sweep.generate(scale, index, label[index])).cpu() for index in batches])
    return images, sum(calls) / len(label), time.process_time() - start


class Scorer:
    """Gives the cells of agreement, distance and diversity in a row of the table."""

    def __init__(self, path: str, n: int) -> None:
        data = open_data(Data(path=path))
        self.features = load_features("classifier", None, data, DEVICE)
        self.reference = reference(data, self.features, min(data.info.count, 10_000), carry_on)
        images, labels = data.images(choose(data.info.count, 2000))
        self.variance = within_class_variance(self.features.extract(images)[0].cpu(), labels)
        self.real = images[:n], labels[:n]

    def __call__(self, images: torch.Tensor, label: torch.Tensor) -> str:
        values, logits = (part.cpu() for part in self.features.extract(images))
        scores = self.reference.scores(values, logits, label, True)
        diversity = within_class_variance(values, label) / self.variance
        return f"{scores.agreement:.0%} | {scores.distance:.1f} | {diversity:.2f}"


def within_class_variance(features: torch.Tensor, label: torch.Tensor) -> float:
    return sum(features[label == k].var(0).sum().item() for k in range(10)) / 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", default=BUNDLED)
    parser.add_argument("--n", type=int, default=200)
    arguments = parser.parse_args()
    train_all(arguments.folder, arguments.data)
    torch.set_num_threads(1)
    scorer = Scorer(arguments.data, arguments.n)
    label = torch.arange(arguments.n) % 10
    shown = []
    print("| method | scale | agreement | distance | diversity | calls | seconds |\n" + "|---" * 7 + "|")
    print(f"| real images | | {scorer(*scorer.real)} | | |")
    for name, (scale, method, sampler) in ROWS.items():
        images, calls, seconds = draw(arguments.folder, label, scale, method, {"sampler": sampler, "seed": 1})
        print(f"| {name} | {scale:g} | {scorer(images, label)} | {calls:.0f} | {seconds:.1f} |", flush=True)
        shown.append(images[:30])
    sheet = torch.stack(shown)
    save_sheet(arguments.folder / "steering.png", sheet, torch.ones(sheet.shape[:2], dtype=torch.bool))


if __name__ == "__main__":
    main()
