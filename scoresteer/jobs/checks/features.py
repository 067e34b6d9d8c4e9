"""Whether the feature extractor's weights are on this node, and load. Nothing is downloaded."""

from pathlib import Path

import torch

from scoresteer.errors import UserError
from scoresteer.evaluation.features import DINOV2, load_features
from scoresteer.networks import hub
from scoresteer.records.diagnosis import Outcome, fault, note, ok
from scoresteer.settings.evaluation import Judging

FETCHING = (
    "`train` downloads them where it is online, and `submit` does so for its nodes, if they share TORCH_HOME "
    "and HF_HOME. Or set evaluation.weights to a copy."
)


def check_features(settings: Judging, device: torch.device) -> Outcome:
    """Absent weights are a fault if the user named the features or weights, and otherwise a note."""
    name = settings.features
    if name == "classifier":
        return ok("The classifier is trained on your data, and needs no weights.")
    weights = _local_weights(settings)
    if weights is None:
        judge = fault if settings.model_fields_set else note
        return judge(f"The {name} weights have not been downloaded.", FETCHING)
    try:
        extractor = load_features(name, str(weights), None, device)
    except UserError:
        return fault(
            f"The {name} weights in {weights} are missing or damaged.",
            f"Delete any damaged copy. {FETCHING}",
        )
    ramp = torch.arange(2 * 3 * 32 * 32).view(2, 3, 32, 32)
    features, _ = extractor.extract(ramp.byte())
    if not features.isfinite().all():
        return fault(f"The {name} weights in {weights} give NaN features.", f"Delete them. {FETCHING}")
    return ok(f"The {name} weights load, and run on {device}.")


def _local_weights(settings: Judging) -> Path | None:
    if settings.features == "dinov2":
        return hub.local_folder(settings.weights or DINOV2)
    if settings.weights:
        return Path(settings.weights)
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    download = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
    return download if download.exists() else None
