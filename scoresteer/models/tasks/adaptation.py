"""Train a LoRA, residual adapters, a ControlNet or an IP-Adapter on a frozen base, and guide it with CFG."""

from typing import TYPE_CHECKING, Any

from scoresteer import ranks
from scoresteer.adapters import Adapted, Adapter, ControlNet, Full, IPAdapter, LoRA, Residual
from scoresteer.adapters.adapter import require_network
from scoresteer.adapters.anatomy import pixel_shape
from scoresteer.errors import UserError
from scoresteer.models.bases import open_base, pin
from scoresteer.models.tasks import dsm
from scoresteer.networks.pretrained.latent import StableDiffusion
from scoresteer.networks.pretrained.pipeline import UNetDenoiser
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.data import Data
from scoresteer.settings.model import Signature

if TYPE_CHECKING:
    from scoresteer.lightning_modules.objective import Objective

LEARN_CONDITIONS = ("lora", "adapter")

sweep = dsm.sweep


def prepare(config: Config, run: Run) -> Config:
    """The config with its base pinned, and with what it leaves open about the data taken from the base."""
    from scoresteer.models.data import open_data  # sampling starts faster without Lightning

    def describe() -> tuple[Config, Signature, tuple[int, ...]]:
        pinned, base = pin(config, run)
        return pinned, signature_of(base), pixel_shape(base)

    config, own, (channels, *size) = ranks.first(describe)
    assert config.data is not None
    implied: dict[str, Any] = {"size": size, "channels": channels, "autoencoder": own.autoencoder}
    data = Data(**implied | config.data.model_dump(exclude_none=True))
    catalog = open_data(data.model_copy(update={"conditions": [], "autoencoder": None})).catalog
    conditions, evaluation = _conditions(config, data, own, catalog), config.evaluation
    if evaluation.features == "classifier" and len(catalog.manifest.classes) < 2:  # it would have no labels
        evaluation = evaluation.model_copy(update={"features": "dinov2", "weights": "facebook/dinov2-small"})
    if "text" in conditions and own.text_encoder:
        text = {"text_encoder": own.text_encoder, "text_length": own.text_length}
        data = data.model_copy(update={} if data.text_encoder else text)
    data = data.model_copy(update={"conditions": conditions})
    return config.model_copy(update={"data": data, "evaluation": evaluation})


def signature_of(base: Any) -> Signature:
    require_network(base)
    plain = Signature(shape=base.shape, classes=base.classes, conditions=base.conditions)
    return getattr(base, "signature", plain)


def _conditions(config: Config, data: Data, base: Signature, catalog: Any) -> list[str]:
    """What to read from the data: what was asked for or is of use, and the source of the picture."""
    classes, members = catalog.manifest.classes, catalog.index("train").dtype.names or ()
    has = {"label": classes, "vector": catalog.manifest.vector_dim, "text": "caption" in members}
    if data.conditions is not None:
        names: list[str] = [name for name in data.conditions if name in has]
    elif config.task in LEARN_CONDITIONS and not (has["text"] and "text" in base.conditions):
        names = [name for name in ("label", "vector") if has[name]]
    else:  # beside a label, a prompt image would have little left to teach
        has["label"] = config.task != "ip-adapter" and classes and set(classes) <= set(base.classes)
        names = [name for name in base.conditions if has.get(name)]
    if config.task not in ("controlnet", "ip-adapter"):
        return names
    member, kind = (
        ("control", config.controlnet.control) if config.task == "controlnet" else ("prompt_image", "auto")
    )
    if kind == "shards" or (kind == "auto" and (member in members or member in (data.conditions or ()))):
        return [*names, member]
    return [*names, "pixels"] if base.autoencoder else names


def _check_data(config: Config, data: Signature, base: Signature) -> None:
    if data.shape != base.shape or (data.autoencoder is None) != (base.autoencoder is None):
        raise UserError(
            f"The data has shape {data.shape}, and the base {base.shape}. Leave out data.size, data.channels "
            "and data.autoencoder, so that they follow the base."
        )
    for name, size in data.sizes().items():
        known = set(data.classes) <= set(base.classes) if name == "label" else base.sizes().get(name) == size
        learnable = name == "label" or (name == "vector" and name not in base.conditions)
        if not (known and name in base.conditions) and not (learnable and config.task in LEARN_CONDITIONS):
            raise UserError(
                f"The base does not know this data's {name}s, and the task {config.task!r} cannot teach it "
                f"them. Leave {name!r} out of data.conditions."
            )


def _adapter(config: Config, data: Signature, base: Any) -> Adapter:
    classes, vector = data.labels, data.vector_dim
    match config.task:
        case "lora":  # it leaves to the base what the base knows
            known = "label" in base.conditions and set(classes) <= set(base.classes)
            vector = 0 if "vector" in base.conditions else vector
            return LoRA(base, () if known else classes, vector, **config.lora.model_dump())
        case "adapter":
            return Residual(base, classes, vector, **config.adapter.model_dump())
        case "ddpo" | "draft" | "adjoint":
            return Full(base) if config.finetuning.full else LoRA(base, **config.lora.model_dump())
        case "controlnet":
            source = {"control": "shards"} if "control" in data.conditions else {}
            return ControlNet(base, **config.controlnet.model_dump() | source)
    return IPAdapter(base, **config.ip_adapter.model_dump())


def build(config: Config, signature: Signature, base: Any = None) -> Adapted:
    """`base` is the config's base, if that is open and verified already."""
    base = open_base(config)[0].model if base is None else base
    own = signature_of(base)
    if isinstance(base, StableDiffusion):  # it is fine-tuned at other sizes than its own
        base.shape = (base.shape[0], *signature.shape[1:])
    labelled = signature.labels and set(signature.labels) <= set(base.classes)
    if isinstance(base, UNetDenoiser) and base.classes and (config.loss.condition_dropout or not labelled):
        raise UserError(
            "This UNet2DModel has class embeddings but no null class, so it adapts only on data labelled "
            "with its own classes (0, 1, ...), and with loss.condition_dropout=0."
        )
    _check_data(config, signature, own.model_copy(update={"shape": base.shape}))
    return Adapted(base, _adapter(config, signature, base), classes=signature.labels)


def objective(config: Config, model: Adapted, **options: Any) -> "Objective":
    from scoresteer.lightning_modules.adaptation import Adaptation

    return Adaptation(model, config.loss, **options)
