"""Denoisers from diffusers pipelines, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Denoiser, NetworkDenoiser, check_labels
from scoresteer.diffusion.schedules import Discrete
from scoresteer.errors import UserError, require
from scoresteer.networks.frozen import canonical
from scoresteer.networks.hub import address
from scoresteer.networks.pretrained.latent import DiT, StableDiffusion, timesteps
from scoresteer.networks.winograd import accelerate

PREDICTIONS = {"epsilon": "noise", "v_prediction": "velocity", "sample": "clean"}
MAX_BETA = 0.999  # a schedule rescaled to zero terminal SNR ends on beta = 1, where alpha = 0
# Half-precision and other variants, such as `model.fp16.safetensors`, have a second dot.
FILES = {
    "allow_patterns": ["*.json", "*.txt", "*/*.safetensors", "diffusion_pytorch_model*.safetensors"],
    "ignore_patterns": ["*.*.safetensors", "safety_checker/*"],
}
UNUSED = ("scheduler", "tokenizer", "safety_checker", "feature_extractor", "image_encoder")


def load_pretrained(name: str | Path) -> Denoiser:
    """The pipeline's network under its own betas and prediction type. Only JSON and safetensors are read."""
    pipeline = Pipeline(name)
    parts = pipeline.parts()
    for needed, build in BUILDERS.items():
        if parts == set(needed):
            return build(pipeline).requires_grad_(False).eval()
    supported = "; ".join(" with ".join(needed) for needed in BUILDERS)
    raise UserError(f"{name} is a pipeline of {', '.join(sorted(parts))}. Those that load are: {supported}.")


class Pipeline:
    """A pipeline's files. Old ones keep every component in the top folder."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.diffusers = str(name), require("diffusers", "pretrained")
        self.folder = Path(name) if Path(name).is_dir() else _download(self.name)

    def place(self, component: str) -> Path:
        return self.folder / component if (self.folder / component).is_dir() else self.folder

    def address(self, component: str) -> str:
        """The name by which an autoencoder or a text encoder finds the component, from any folder."""
        return f"{canonical(self.name)}/{component}"

    def config(self, path: Path) -> dict[str, Any]:
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{self.name} is not a whole diffusers pipeline: cannot read {path}.") from error

    def parts(self) -> set[str]:
        """The class names of its components, other than those in `UNUSED`."""
        index = self.config(self.folder / "model_index.json")
        return {v[1] for key, v in index.items() if key not in UNUSED and isinstance(v, list) and v[1]}

    def process(self) -> tuple[Discrete, str]:
        """The schedule and the prediction that it was trained with."""
        config = self.config(self.place("scheduler") / "scheduler_config.json")
        prediction = config.get(
            "prediction_type", "epsilon" if config.get("predict_epsilon", True) else "sample"
        )
        if "beta_schedule" not in config or prediction not in PREDICTIONS:
            raise UserError(
                f"{self.name} uses {config.get('_class_name')} predicting {prediction}. Only schedulers with "
                f"betas load, predicting one of: {', '.join(PREDICTIONS)}."
            )
        known = self.diffusers.DDPMScheduler().config
        betas = self.diffusers.DDPMScheduler(
            **{k: config[k] for k in known if k in config and k[0] != "_"}
        ).betas
        return Discrete(tuple(betas.clamp(max=MAX_BETA).tolist())), PREDICTIONS[prediction]

    def network(self, component: str, kind: str) -> Any:
        place = self.place(component)
        if not any(place.glob("*.safetensors")):
            raise UserError(
                f"{self.name} has no safetensors weights, and pickles can run code. Convert them."
            )
        try:
            network, loading = getattr(self.diffusers, kind).from_pretrained(
                place, use_safetensors=True, output_loading_info=True, low_cpu_mem_usage=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot load {place}: {str(error).splitlines()[0]}") from error
        if unmatched := [*loading["missing_keys"], *loading["unexpected_keys"]]:
            raise UserError(f"The weights in {place} do not match its config.json: see {unmatched[0]}.")
        from scoresteer.networks.fused import fuse  # it imports diffusers

        return fuse(accelerate(network))


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "pretrained")
    try:
        offline = hub.constants.HF_HUB_OFFLINE  # or version 1 of the client asks the hub for a pinned commit
        return Path(
            hub.snapshot_download(name, revision=address(name).revision, local_files_only=offline, **FILES)
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is no run, export or diffusers folder, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}). Check the path or the hub id."
        ) from error


class UNetDenoiser(NetworkDenoiser):
    """A `UNet2DModel`, unconditional or with class embeddings. Its clean estimate is never clipped."""

    network: Any
    has_null = False

    def __init__(self, network: nn.Module, schedule: Discrete, prediction: str) -> None:
        config: Any = network.config
        size = (config.sample_size,) * 2 if isinstance(config.sample_size, int) else config.sample_size
        if size is None or config.out_channels not in (config.in_channels, 2 * config.in_channels):
            raise UserError(
                "This UNet2DModel states no sample_size, or takes inputs besides the noisy image."
            )
        classes = [str(k) for k in range(config.num_class_embeds or 0)]
        super().__init__(network, (config.in_channels, *size), schedule, prediction, classes)

    def output(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        step = timesteps(t, x)
        if self.network.config.time_embedding_type == "learned":
            step = step.round().long()
        label = fields(condition).get("label") if self.classes else None
        if self.classes and (label is None or label.min() < 0):
            raise UserError("This pretrained model has no null class: give a label, and keep the scale at 1.")
        return self.network(x, step, label).sample[:, : x.shape[1]]  # further channels are a learned variance

    def check(self, condition: Condition) -> None:
        for name, value in fields(condition).items():
            if name != "label" or not self.classes:
                raise UserError(
                    f"This pretrained model takes no {name}. Steer it with a method and a reward."
                )
            check_labels(value, len(self.classes))


def _unet(pipeline: Pipeline) -> Denoiser:
    schedule, prediction = pipeline.process()
    return UNetDenoiser(pipeline.network("unet", "UNet2DModel"), schedule, prediction)


def _dit(pipeline: Pipeline) -> Denoiser:
    names = pipeline.config(pipeline.folder / "model_index.json").get("id2label")
    network = pipeline.network("transformer", "DiTTransformer2DModel")
    return DiT(network, *pipeline.process(), pipeline.address("vae"), names)


def _stable_diffusion(pipeline: Pipeline) -> Denoiser:
    network = pipeline.network("unet", "UNet2DConditionModel")
    return StableDiffusion(network, *pipeline.process(), *map(pipeline.address, ("vae", "text_encoder")))


# A pipeline's components, by class name, and what makes a denoiser of them.
BUILDERS: dict[tuple[str, ...], Callable[[Pipeline], Denoiser]] = {
    ("UNet2DModel",): _unet,
    ("DiTTransformer2DModel", "AutoencoderKL"): _dit,
    ("Transformer2DModel", "AutoencoderKL"): _dit,  # its name in older pipelines
    ("UNet2DConditionModel", "AutoencoderKL", "CLIPTextModel"): _stable_diffusion,
}
