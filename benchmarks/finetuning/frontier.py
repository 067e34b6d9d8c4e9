"""Reward against KL over a sweep of lambda, for each method and for SMC, drawn as finetune-frontier.png.

The reward is brightness, and the base that of fashion.py, at scale 1. Finished runs are kept.
"""

import json
import logging
import warnings

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from PIL import Image

import scoresteer as ss
from benchmarks.common import OUT, QUIET, report
from benchmarks.finetuning.fashion import base
from benchmarks.finetuning.reward_weighted import RewardWeighted
from benchmarks.finetuning.rewards import brightness
from scoresteer.adapters import Adapted, LoRA
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.models.data import open_data
from scoresteer.records.reward_checks import Check

FOLDER = OUT / "finetune-frontier"
STEPS = 10
LAMBDAS = (0.1, 0.03, 0.01, 0.0)
# The class, the preset whose settings it takes, its values of lambda, and its colour.
METHODS = {
    "adjoint": (ss.AdjointMatching, "adjoint", LAMBDAS, "#2563eb"),
    "draft": (ss.DRaFT, "draft", LAMBDAS, "#16a34a"),
    "ddpo": (ss.DDPO, "ddpo", LAMBDAS[1:], "#ea580c"),
    "reward-weighted": (RewardWeighted, "adjoint", LAMBDAS[:2], "#9333ea"),
}
OFFSETS = {
    "adjoint": (-8, 6),
    "draft": (3, -10),
    "ddpo": (6, -3),
    "reward-weighted": (6, -3),
    "SMC": (-20, 4),
}


def tuned(name, temperature):
    """Return the checks of the base and of the model after 40 steps, and their folder."""
    method, preset, *_ = METHODS[name]
    out = FOLDER / f"{name}-{temperature:g}"
    if len(Check.all_in(out)) < 2:
        config = build_config(read_keys(preset, [f"base={base()}", "reward=brightness"]))
        torch.manual_seed(0)
        model = ss.load(base())
        finetuning = config.finetuning.model_copy(update={"temperature": temperature, "steps": STEPS})
        options = {"finetuning": finetuning, "optimizer": config.optimizer, "ema": config.ema}
        watch = ss.RewardWatch(out, features="classifier", n=240, steps=STEPS, sampler="sde")
        trainer = pl.Trainer(max_steps=40, devices=1, callbacks=[watch], **QUIET)
        trainer.fit(method(Adapted(model, LoRA(model)), brightness, **options), open_data(config.data))
    return *Check.all_in(out), out


def by_smc(temperature):
    """Return the mean reward and the KL, E r / lambda - log Z, over one population of 128 for each class."""
    file = FOLDER / f"smc-{temperature:g}.json"
    if not file.exists():
        model = ss.load(base())
        results = [
            ss.steering.smc(model, brightness, temperature, 128, label, condition=label, steps=STEPS)
            for label in range(len(model.classes))
        ]
        reward = torch.cat([brightness(result.samples) for result in results]).mean().item()
        log_z = sum(result.log_z for result in results) / len(results)
        file.write_text(json.dumps([reward, reward / temperature - log_z]))
    return json.loads(file.read_text())


def line(axes, name, colour, temperatures, kls, values):
    axes.plot(kls, values, "o-", color=colour, label=name, markersize=4)
    for temperature, *point in zip(temperatures, kls, values, strict=True):
        axes.annotate(
            f"{temperature:g}", point, OFFSETS[name], textcoords="offset points", color=colour, size=8
        )


def main():
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=".*lightning")
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(3, 2.3))
    gains, labels = top.subplots(1, 2, sharex=True)
    for name, (*_, temperatures, colour) in METHODS.items():
        runs = [tuned(name, temperature) for temperature in temperatures]
        first = runs[0][0]
        kls = [after.kl for _, after, _ in runs]
        line(gains, name, colour, temperatures, kls, [after.gain(first) for _, after, _ in runs])
        line(labels, name, colour, temperatures, kls, [100 * after.agreement for _, after, _ in runs])
        for temperature, (_, after, _) in zip(temperatures, runs, strict=True):
            objective = f"{after.reward - first.reward - temperature * after.kl:.3f}"
            details = {"gain less lambda KL": objective, "after": after.summary(first)}
            report(f"{name} at lambda {temperature:g}", [after.gain(first)], " deviations", **details)
    rewards, kls = zip(*map(by_smc, LAMBDAS[:-1]), strict=True)
    found = [(reward - first.reward) / first.reward_std for reward in rewards]
    line(gains, "SMC", "black", LAMBDAS[:-1], kls, found)
    for temperature, gain, kl in zip(LAMBDAS, found, kls, strict=False):
        report(f"SMC at lambda {temperature:g}", [gain], " deviations", KL=round(kl, 1))

    gains.set(ylabel="gain in reward, in the base's deviations", xscale="log")
    labels.set(ylabel="label agreement, %", ylim=(0, 100))
    labels.axhline(100 * first.agreement, color="grey", linestyle=":")
    gains.legend(frameon=False)
    for axes in (gains, labels):
        axes.set_xlabel("KL to the base, in nats; points are labelled by λ")
        axes.spines[["top", "right"]].set_visible(False)
    sheets = {f"adjoint, λ = {value:g}": tuned("adjoint", value) for value in LAMBDAS}
    files = {title: after.file(out, "png") for title, (_, after, out) in sheets.items()}
    files = {"base": first.file(tuned("adjoint", 0.0)[2], "png")} | files
    for axes, (title, file) in zip(bottom.subplots(1, len(files)), files.items(), strict=True):
        sheet = Image.open(file)
        axes.imshow(sheet.crop((0, 0, sheet.width, sheet.height * 8 // 10)), "gray", vmin=0, vmax=255)
        axes.set_title(title, size=10)
        axes.set(xticks=[], yticks=[])  # the frame shows a sheet that is all white
    figure.savefig(OUT / "finetune-frontier.png", dpi=110)


if __name__ == "__main__":
    main()
