"""How much sooner the `demo` preset reaches the quality of the better of two tuned peers.

    python -m benchmarks.training.time_to_quality            # fashion and cifar; or name one
    python -m benchmarks.training.time_to_quality --search   # the peers' search over size and rate

Each peer trains for two budgets, and we train for shorter ones with three seeds. Every model then draws the
same requests with the same sampler at each guidance scale, and each feature extractor keeps its best scale.
The ratio is the peer's budget over the time at which our curve crosses its distance.
`--resume` keeps what an earlier call has finished. docs/performance.md says how to install the peers.
"""

import json
import math
import shutil
from functools import cache
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torchvision.utils import save_image

import scoresteer as ss
from benchmarks.common import OUT, SOURCES, report, scoresteer, seconds, shards
from benchmarks.training import peers
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.metrics import frechet_distance, square_root
from scoresteer.networks.hardware import keep_freed_memory
from scoresteer.pixels import from_pixels, to_pixels

DEVICE = torch.device("cpu")  # on a GPU, budgets of seconds would go to compiling
FOLDER = OUT / "time-to-quality"
SEEDS = 3
N = 500
STEPS = 10
SCALES = (1.5, 2.5, 4)
THEIR_BUDGETS = {"fashion": (160, 80), "cifar": (80, 40)}
OUR_BUDGETS = {"fashion": (10, 20, 40), "cifar": (5, 10, 20)}
RECIPES = {
    "diffusers": [
        *({"widths": (16, 32, 64), "batch": 16, "lr": lr} for lr in (3e-3, 1.5e-3, 8e-3)),
        {"widths": (16, 32, 32), "batch": 8, "lr": 3e-3},
        {"widths": (32, 64, 64), "batch": 8, "lr": 2e-3},
    ],
    "k-diffusion": [
        *({"width": 64, "depth": 4, "batch": 32, "lr": lr} for lr in (1e-2, 4e-3)),
        {"width": 128, "depth": 3, "batch": 16, "lr": 3e-3},
        {"width": 64, "depth": 3, "batch": 32, "lr": 2e-2},
        {"width": 64, "depth": 4, "batch": 32, "lr": 1e-2, "weighting": "karras"},
    ],
}
CHOSEN = {"fashion": {"diffusers": 0, "k-diffusion": 0}, "cifar": {"diffusers": 0, "k-diffusion": 2}}


@cache
def dataset(name):
    data = ss.ShardDataModule(shards(name))
    return data, *(part.to(DEVICE) for part in data.images(torch.arange(data.info.count)))


@cache
def feature_extractors(name):
    """Return each feature extractor with the real images' moments. The ResNet knows neither dataset."""
    import timm

    data, images, _ = dataset(name)
    classifier = load_features("classifier", None, data, DEVICE)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).to(DEVICE).eval()

    @torch.no_grad()
    def imagenet(pixels):
        parts = (F.interpolate(2 * from_pixels(part), 64, mode="bilinear") for part in pixels.split(50))
        return torch.cat([resnet(part.expand(-1, 3, -1, -1)) for part in parts])

    extractors = {"classifier": lambda pixels: classifier.extract(pixels)[0], "ResNet-18": imagenet}
    found = {}
    for kind, extract in extractors.items():
        real = extract(images[choose(len(images), 4000)]).double()
        found[kind] = (extract, real.mean(0), square_root(real.T.cov()))
    return found


def quality(name, label, load):
    """Return each feature extractor's distance at its best scale. `load` gives the model."""
    path = FOLDER / f"{name}-{label}.json"
    if not path.exists():
        model = load()
        labels = torch.arange(N) % len(model.classes)
        found = {kind: {} for kind in feature_extractors(name)}
        for scale in SCALES:
            guided = ss.steering.CFG(model, scale)
            pixels = to_pixels(ss.sample(guided, N, labels, STEPS, sampler="sde"))
            save_image(pixels[:100] / 255, FOLDER / f"{name}-{label}-scale-{scale}.png", nrow=10)
            for kind, (extract, mean, root) in feature_extractors(name).items():
                found[kind][scale] = frechet_distance(extract(pixels), mean, root).value
        path.write_text(json.dumps(found))
    return {kind: min(by_scale.values()) for kind, by_scale in json.loads(path.read_text()).items()}


def theirs(name, peer, budget, choice):
    """Train it unless that is done, and return its label and loader."""
    data, images, labels = dataset(name)
    recipe = RECIPES[peer][choice]
    classes = data.info.classes
    label = f"{peer}-{choice}-{budget}s"
    path = FOLDER / f"{name}-{label}.pt"
    if not path.exists():
        torch.save(peers.train(peer, images, labels, classes, budget, **recipe).state_dict(), path)

    def load():
        size = {key: value for key, value in recipe.items() if key not in ("lr", "batch")}
        model = peers.PEERS[peer](data.info.shape, classes, **size)
        model.load_state_dict(torch.load(path))
        return peers.for_sampling(model.to(DEVICE))

    return label, load


def ours(name, budget, seed):
    """Train ours through the command, and return its label, its loader and its seconds outside the loop."""
    label = f"ours-{seed}-{budget}s"
    run = FOLDER / f"{name}-{label}"
    clock = run / "seconds.txt"
    if not clock.exists():
        job = [
            f"data.path={shards(name)}",
            f"seed={seed}",
            "evaluation.every=0",
            "trainer.limit_val_batches=0",
        ]
        job += ["trainer.accelerator=cpu", "trainer.max_steps=null", f"trainer.max_time={budget}"]
        clock.write_text(str(seconds(lambda: scoresteer("demo", "--out", run, *job))))
    return label, lambda: ss.load(run), float(clock.read_text()) - budget


def crossing(curve, level):
    """Return when the (seconds, distance) points first fall to `level`, interpolated on log-log axes.

    A curve that starts below the level gives its first time, and one that stays above gives infinity.
    """
    if curve[0][1] <= level:
        return curve[0][0]
    for (t0, d0), (t1, d1) in pairwise(curve):
        if d1 <= level:
            return t0 * (t1 / t0) ** (math.log(d0 / level) / math.log(d0 / d1))
    return math.inf


def compare(name, train_only):
    rivals = {
        (peer, budget): theirs(name, peer, budget, k)
        for peer, k in CHOSEN[name].items()
        for budget in THEIR_BUDGETS[name]
    }
    runs = {(seed, budget): ours(name, budget, seed) for seed in range(SEEDS) for budget in OUR_BUDGETS[name]}
    if train_only:
        return
    levels = {key: quality(name, *rival) for key, rival in rivals.items()}
    reached = {key: quality(name, label, load) for key, (label, load, _) in runs.items()}
    report(f"{name}: our start and finish, outside the loop", [run[2] for run in runs.values()], " s")
    for kind in next(iter(levels.values())):
        curves = [[(t, reached[seed, t][kind]) for t in OUR_BUDGETS[name]] for seed in range(SEEDS)]
        for k, budget in enumerate(OUR_BUDGETS[name]):
            report(f"{name}, {kind}: our distance after {budget} s", [curve[k][1] for curve in curves], "")
        for budget in THEIR_BUDGETS[name]:
            both = {peer: round(levels[peer, budget][kind], 2) for peer in RECIPES}
            ratios = [budget / crossing(curve, min(both.values())) for curve in curves]
            report(f"{name}, {kind}: sooner than the better peer's {budget} s", ratios, **both)


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    search: bool = False,
    train_only: bool = False,
    resume: bool = False,
):
    peers.k_diffusion("models")  # a missing peer or dataset should stop the run at its start
    for name in names or SOURCES:
        shards(name)
    if FOLDER.exists() and not resume:
        shutil.rmtree(FOLDER)
    FOLDER.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()  # as our command does
    for name in names or SOURCES:
        if not search:
            compare(name, train_only)
            continue
        for peer, recipes in RECIPES.items():
            for choice, recipe in enumerate(recipes):
                print(
                    name, peer, recipe, quality(name, *theirs(name, peer, min(THEIR_BUDGETS[name]), choice))
                )


if __name__ == "__main__":
    typer.run(main)
