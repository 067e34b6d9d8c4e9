"""Starting a run folder, or taking it over from an earlier job."""

import logging
import platform
import secrets
from importlib import metadata
from pathlib import Path
from typing import Any

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.files import write_json, write_text
from scoresteer.launch.config import Config, flatten
from scoresteer.records.run import FORMAT_VERSION, Run
from scoresteer.settings import data
from scoresteer.settings.model import Signature

log = logging.getLogger(__name__)

# What may change when a run goes on: how and how long it is computed, but not what it learns from.
CHANGEABLE = (
    *("trainer.", "execution.", "evaluation.", "checkpoint.", "wandb.", "slurm.", "nightly."),
    *("optimizer.lr.", "optimizer.clip.", "optimizer.decay.", "ema.others.", "finetuning.watch_every."),
    *(f"data.{key}." for key in data.OPERATIONAL),
    "pins.",  # they are verified when the models that they name are opened
)
# What an adapter's run fills in from its base when it starts. They are compared once they are filled in.
FROM_BASE = (
    *("base_step", "base_digest", "data.size", "data.channels", "data.conditions"),
    *("data.autoencoder", "data.text_encoder", "data.text_length", "finetuning.scale"),
)
PACKAGES = ("scoresteer", "torch", "pytorch-lightning", "torch-fidelity", "wandb", "numpy")


def check_unchanged(run: Run, config: Config, fingerprint: str | None = None) -> None:
    """Refuse a config or data that would corrupt the run's checkpoints."""
    if not run.identity.exists():
        if run.config.exists() or run.metrics.exists() or run.checkpoints():
            raise UserError(
                f"{run.path} holds files that a run would overwrite, but is no run. Choose another --out."
            )
        return
    identity = run.describe()
    if not run.checkpoints():
        return
    before, now = flatten(Config(**identity["config"]).plain()), flatten(config.plain())
    if before["base_digest"]:  # the digest vouches for the base, wherever it now lies
        now |= {key: before[key] for key in ("base", *(() if config.base_digest else FROM_BASE))}
    changed = [
        f"{key} ({before.get(key)!r} -> {now.get(key)!r})"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not f"{key}.".startswith(CHANGEABLE)
    ]
    if fingerprint not in (None, identity["data"]):
        changed.append("data.path (other images or labels)")
    if changed:
        raise UserError(
            f"{run.path} cannot go on with a different {', '.join(changed)}. "
            f"Change that back (the run's config is {run.config}), or choose a new --out."
        )


def take_over(
    run: Run, config: Config, signature: Signature, fingerprint: str
) -> tuple[Path | None, dict[str, Any]]:
    """With the lock held: the checkpoint to go on from, if any, and a folder that is tidy up to its step."""
    from scoresteer.networks.checkpoints import newest_sound

    check_unchanged(run, config, fingerprint)
    path, checkpoint = newest_sound(run) if run.checkpoints() else (None, {})
    step = checkpoint.get("step", 0)
    if step > (config.trainer.max_steps or step):
        raise UserError(f"{run.path} is at step {step}, past trainer.max_steps={config.trainer.max_steps}.")
    if checkpoint and Signature(**checkpoint["signature"]) != signature:
        raise UserError(
            f"{run.path} was trained on data of another shape, classes or encoders. Choose a new --out."
        )
    for later, damaged in run.checkpoints().items():
        if later > step:
            damaged.replace(damaged.with_suffix(".damaged"))
    for partial in run.path.glob("checkpoints/.*.partial"):
        partial.unlink()
    for result in run.results():
        if result.step > step:  # of weights that no longer exist
            (run.evaluations / f"{result.name}.json").replace(run.evaluations / f"{result.name}.stale")
    identity = {
        "format_version": FORMAT_VERSION,
        "id": run.describe()["id"] if run.identity.exists() else secrets.token_hex(4),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in PACKAGES},
        "data": fingerprint,
        "signature": signature.model_dump(mode="json"),
        "config": config.plain(),
    }
    write_json(run.identity, identity)
    write_text(run.config, config.yaml())
    if not step:  # a resume must not overwrite the code that the run began with
        trusted.keep(config.plain()["model"], run.path)
    run.rewind(step)
    if step:
        log.info("Resuming from step %d.", step)
    return path, checkpoint
