"""Under bfloat16, the KL and the likelihood ratio measure the change of the weights, and not rounding."""

import pytest
import pytorch_lightning as pl
import torch

import scoresteer as ss
from scoresteer.adapters import Adapted, Full, LoRA
from scoresteer.records.reward_checks import Check

pytestmark = pytest.mark.filterwarnings("ignore:Found .* in eval mode", "ignore:Total length of")


def nearly_the_base(run, adapter):
    """Return the model with trainable weights, which `one_step` moves by about 1e-4."""
    torch.manual_seed(0)
    base = ss.load(run.path, device="cpu")
    return Adapted(base, adapter(base)) if adapter else base.requires_grad_(True)


def one_step(method, model, precision, data, callbacks=(), **options):
    def red(x):
        return x[:, 0].mean((1, 2))

    finetuning = {"scale": 5, "steps": 4}
    module = method(model, red, finetuning=finetuning, optimizer={"name": "adamw", "lr": 1e-7}, **options)
    with torch.no_grad():
        for weight in (p for p in model.parameters() if p.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=1e-4)
    trainer = pl.Trainer(
        max_steps=1, barebones=True, accelerator="cpu", precision=precision, callbacks=list(callbacks)
    )
    trainer.fit(module, data)
    return module.latest


@pytest.mark.parametrize(
    ("method", "adapter"), [(ss.DRaFT, LoRA), (ss.DDPO, LoRA), (ss.AdjointMatching, Full), (ss.DRaFT, None)]
)
def test_the_kl_and_the_gradient_are_those_of_float32(tiny_run, method, adapter):
    def figures(precision):
        model = nearly_the_base(tiny_run, adapter)
        return one_step(method, model, precision, ss.Prompts(model.classes, 32))

    exact, mixed = figures("32-true"), figures("bf16-mixed")
    assert mixed["train/kl"] == pytest.approx(exact["train/kl"], rel=0.05)
    assert mixed["train/gradient_norm"] == pytest.approx(exact["train/gradient_norm"], rel=0.1)


@pytest.mark.parametrize("updates", [2, 3])  # they visit some of the four steps, or all
def test_no_step_is_clipped_while_the_weights_hardly_move(tiny_run, updates):
    model = nearly_the_base(tiny_run, LoRA)
    ddpo = {"clip": 5e-3, "updates": updates}
    assert (
        one_step(ss.DDPO, model, "bf16-mixed", ss.Prompts(model.classes, 32), ddpo=ddpo)["train/clipped"] == 0
    )


@pytest.mark.parametrize("adapter", [LoRA, None])
def test_the_checks_report_the_kl_of_float32(tiny_run, tiny_shards, tmp_path, adapter):
    def kl(precision):
        watch = ss.RewardWatch(tmp_path / precision, features="classifier", n=12, steps=2)
        data = ss.ShardDataModule(tiny_shards, batch_size=32)
        one_step(ss.DRaFT, nearly_the_base(tiny_run, adapter), precision, data, [watch])
        return Check.all_in(watch.out)[-1].kl

    assert kl("bf16-mixed") == pytest.approx(kl("32-true"), rel=0.01)


def test_the_first_update_reuses_the_exact_estimates_of_its_paths(tiny_run):
    passes = []

    class Counting(ss.DDPO):
        def exact_estimates(self, model, paths, steps):
            passes.append(self.turn)
            return super().exact_estimates(model, paths, steps)

    model = nearly_the_base(tiny_run, LoRA)
    one_step(Counting, model, "bf16-mixed", ss.Prompts(model.classes, 32), ddpo={"updates": 2})
    assert passes == [0, 0, 1, 1]  # of the model and of its base
