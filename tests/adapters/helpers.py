import torch

from scoresteer.records.run import Run
from tests.support import cli

SIZE = 8
TASKS = ["lora", "adapter", "controlnet", "ip-adapter"]
SHORT = [
    "data.batch_size=4",
    "optimizer.lr=1e-2",
    "trainer={max_steps: 4, precision: 32-true, accelerator: cpu}",
    "evaluation={every: 0, n: 6, steps: 2, scales: [2]}",
    "checkpoint={every: 2, keep: 5}",
    "wandb.mode=disabled",
]


def adapt_arguments(task, base, out, *overrides):
    return ["train", task, "--out", str(out), f"base={base}", *SHORT, *overrides]


def adapt(task, base, out, *overrides):
    cli(*adapt_arguments(task, base, out, *overrides))
    return Run(out)


def disturb(weights, size=0.1):
    """Stands in for training: no weight stays at zero."""
    with torch.no_grad():
        for weight in weights:
            weight += size * torch.randn_like(weight)


def inputs(model, levels=(0.3, 2.0, 12.0)):
    """Seeded x and t, one row for each noise level."""
    x = torch.randn(len(levels), *model.shape, generator=torch.Generator().manual_seed(1))
    return x, model.schedule.time(torch.tensor(levels))


def assert_names_no_path(export, private):
    for file in export.rglob("*.*"):
        assert str(private).encode() not in file.read_bytes(), file
