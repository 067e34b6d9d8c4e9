"""Train under your own Trainer, then save, load, evaluate and plot: python notebook.py SHARDS OUT [STEPS]"""

import sys
from pathlib import Path

import pytorch_lightning as pl

import scoresteer as ss

shards = sys.argv[1]
out = Path(sys.argv[2])
steps = int(sys.argv[3]) if sys.argv[3:] else 2000

# %% Train
data = ss.ShardDataModule(shards, batch_size=32)
info = data.info
network = ss.networks.Transformer(info.shape, width=64, depth=2, heads=2, patch=4, label=len(info.classes))
module = ss.ConditionalDSM(
    ss.NetworkDenoiser(network, info.shape, classes=info.classes), optimizer={"lr": 1e-2}
)
pl.Trainer(max_steps=steps, devices=1, logger=False, enable_checkpointing=False).fit(module, data)

# %% Save and load. Every command opens this folder too.
ss.save(module.averaged(), out / "model", data=data)
model = ss.load(out / "model")

# %% Evaluate. In a notebook, `result` by itself shows its table and plot.
result = ss.evaluate(model, data=data, scales=[1, 1.5, 2, 3], n=500, steps=10, features="classifier")
print(f"Scale {result.best.scale:g} is best, at a distance of {result.best.distance:.1f}.")
result.plot().savefig(out / "scales.png")
