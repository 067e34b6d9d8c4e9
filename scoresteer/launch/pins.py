"""Tying a run to the encoders and the reward that it was trained with.

A config's `pins` has, for each such model, a hash of its files under its role, and its hub revision under
`ROLE_revision`. A pinned revision is the one that loads, and files with another hash are refused.
"""

import shutil
from pathlib import Path

from scoresteer.errors import UserError
from scoresteer.files import atomic
from scoresteer.launch.config import Config
from scoresteer.networks import checkpoints, hub
from scoresteer.networks.identity import short_hash
from scoresteer.records.run import Run
from scoresteer.records.watch import FOLDER
from scoresteer.settings.model import Signature
from scoresteer.settings.steering import reward_parts

REVISION = "_revision"
REWARD_COPY = "reward_copy"


def hold_revisions(config: Config) -> None:
    """Make hub models load at the revisions that the config pins."""
    hub.hold(value for key, value in config.pins.items() if key.endswith(REVISION))


def starting(config: Config, run: Run) -> Config:
    """Return the config with the run's own pins if it resumes. A new run keeps only the given revisions."""
    if run.identity.exists() and run.checkpoints():
        pins = run.describe()["config"].get("pins", {})
    else:
        pins = {key: value for key, value in config.pins.items() if key.endswith(REVISION)}
    if config.reward:
        _keep_reward_code(config.reward, run)
        if Run(config.reward).identity.exists():
            pins = pins | {REWARD_COPY: str(_keep_predictor(Run(config.reward), run))}
    return config.model_copy(update={"pins": pins})


def reward_of(config: Config) -> str:
    """Return the name under which the pinned reward opens."""
    return config.pins.get(REWARD_COPY, str(config.reward))


def _encoders(config: Config, signature: Signature) -> dict[str, str]:
    names = {
        "autoencoder": signature.autoencoder,
        "text_encoder": signature.text_encoder,
        "image_encoder": config.ip_adapter.encoder if config.task == "ip-adapter" else None,
    }
    return {role: name for role, name in names.items() if name}


def verify_encoders(config: Config, signature: Signature) -> None:
    """Refuse an encoder whose files have changed. One that is not here yet comes at its pinned revision."""
    for role, name in _encoders(config, signature).items():
        if role in config.pins and hub.files_digest(name) not in (None, config.pins[role]):
            raise UserError(
                f"{name} is not the {role.replace('_', ' ')} that this model was trained with: its weights "
                "have changed. Put the earlier ones back."
            )


def completed(config: Config, signature: Signature) -> Config:
    """Return the config with pins for all that the job has loaded, or refuse a reward that has changed."""
    models = _encoders(config, signature)
    found = {role: hub.files_digest(name) for role, name in models.items()}
    if config.base:
        models["base"] = config.base
    if config.reward and REWARD_COPY not in config.pins:
        found["reward"] = _reward_digest(config.reward)
        if config.pins.get("reward", found["reward"]) != found["reward"]:
            raise UserError(
                f"The files of the reward {config.reward} have changed since this run began. Put them back, "
                "or choose a new --out."
            )
        if ":" in config.reward:
            models["reward"] = reward_parts(config.reward)[1][-1]
    found |= {role + REVISION: hub.revision_of(name) for role, name in models.items() if "/" in name}
    pins = {key: value for key, value in found.items() if value} | config.pins
    return config.model_copy(update={"pins": pins})


def _reward_digest(reward: str) -> str:
    """Return a hash of the images and models that a reward names. Its code is compared with a copy."""
    digests = []
    for word in reward_parts(reward)[1]:
        path = Path(word)
        if path.is_dir():
            digests += [hub.file_digest(file) for file in sorted(path.glob("*.safetensors"))]
        elif path.is_file() and path.suffix != ".py":
            digests.append(hub.file_digest(path))
    return short_hash(digests)


def _keep_predictor(predictor: Run, run: Run) -> Path:
    """Return the run's own copy of the predictor's checkpoint, as the predictor may train on."""
    copy = run.path / FOLDER / "predictor.pt"
    if not (run.checkpoints() and copy.exists()):
        with checkpoints.newest_sound(predictor)[0].open("rb") as original, atomic(copy) as file:
            shutil.copyfileobj(original, file)
    return copy


def _keep_reward_code(reward: str, run: Run) -> None:
    """Keep a copy of the reward's code, which is never run, and refuse to resume with other code."""
    file = Path(reward.rpartition(":")[0])
    copy = run.path / FOLDER / "reward.py"
    if file.suffix != ".py" or not file.is_file():
        return
    if not (run.checkpoints() and copy.exists()):
        with atomic(copy) as kept:
            kept.write(file.read_bytes())
    elif file.read_bytes().splitlines() != copy.read_bytes().splitlines():
        raise UserError(
            f"{file} has changed since this run began. Restore it from {copy}, or choose a new --out. If the "
            "reward's values are the same as before, delete that copy."
        )
