"""A user's own Trainer on two ranks, whose checkpoints hold what rank 0 has."""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

import scoresteer as ss
from scoresteer.networks.transformer import Transformer
from tests.support import own_trainer, spawn


class Saves(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == 3:
            trainer.save_checkpoint(self.folder / "own.ckpt")
            if trainer.is_global_zero:
                torch.save(trainer.optimizers[0].state_dict(), self.folder / "optimizer.pt")

    def on_train_end(self, trainer, module):
        kind = "resumed" if trainer.ckpt_path else "unbroken"
        torch.save(module.state_dict(), self.folder / f"{kind}-{trainer.global_rank}.pt")


def fit(shards, folder, checkpoint=None):
    torch.manual_seed(0)
    data = ss.ShardDataModule(shards, batch_size=8)
    network = Transformer(data.info.shape, width=32, depth=1, heads=2, patch=4, label=3)
    module = ss.ConditionalDSM(ss.NetworkDenoiser(network, data.info.shape))
    options = {"devices": 2, "strategy": "ddp_fork", "limit_val_batches": 0}
    own_trainer(max_steps=5, callbacks=[Saves(folder)], **options).fit(module, data, ckpt_path=checkpoint)


def test_it_resumes_exactly_from_the_optimisers_state_on_rank_zero(tiny_shards, tmp_path):
    launcher = [sys.executable, "-m", "tests.cluster.test_own_trainer"]
    spawn(tiny_shards, tmp_path, launcher=launcher, cwd=Path(__file__).parents[2])
    weights = torch.load(tmp_path / "unbroken-0.pt")
    for name in ("unbroken-1", "resumed-0", "resumed-1"):
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), weights, rtol=0, atol=0)
    state = torch.load(tmp_path / "optimizer.pt")["state"]
    assert len(state) == len(weights)
    assert all(entry["momentum"].any() for entry in state.values())


if __name__ == "__main__":
    shards, folder = map(Path, sys.argv[1:])
    fit(shards, folder)
    fit(shards, folder, folder / "own.ckpt")
