"""A pretrained family that the package does not know, registered from here alone."""

import diffusers
import peft
import pytest
import torch

import scoresteer as ss
from scoresteer.networks import pretrained
from scoresteer.networks.anatomy import Anatomy
from scoresteer.networks.conventions import Conventions
from scoresteer.networks.encoder_copies import TransformerCopy
from scoresteer.networks.pretrained.family import Pretrained, is_diffusers, sample_size, timesteps
from tests.adapters.helpers import SIZE, adapt, inputs

NETWORK = "PixArtTransformer2DModel"


class PixArtAnatomy(Anatomy):
    lora_targets = ("attn1.to_q", "attn1.to_v", "proj_out")
    modulations = ("adaln_single.linear",)

    def block_width(self, module):
        return module.dim if is_diffusers(module, "BasicTransformerBlock") else None

    def copy_encoder(self, factor):
        return TransformerCopy(self.network, self.blocks(), self.network.config.patch_size, factor)


class PixArtConventions(Conventions):
    adapters_fade = False

    def write_lora(self, lora, out):
        super().write_lora(lora, out)
        return "peft.PeftModel.from_pretrained(pipeline.backbone, THIS_FOLDER)"


class PixArt(Pretrained):
    """PixArt's transformer, on pixels and with no text."""

    components = ((NETWORK,),)
    network_component = "backbone"
    anatomy = PixArtAnatomy
    conventions = PixArtConventions()
    has_null = False

    @classmethod
    def from_pipeline(cls, pipeline):
        network = pipeline.network(cls.network_component, NETWORK)
        return cls(network, (network.config.in_channels, *sample_size(network)), *pipeline.discrete_process())

    def output(self, x, t, condition):
        return self.network(x, timestep=timesteps(t, x)).sample


class PixelPipeline(diffusers.DiffusionPipeline):
    def __init__(self, backbone, scheduler):
        super().__init__()
        self.register_modules(backbone=backbone, scheduler=scheduler)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    network = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=3,
        out_channels=3,
        num_layers=2,
        cross_attention_dim=None,
        sample_size=SIZE,
    )
    path = tmp_path_factory.mktemp("family") / "pixart"
    PixelPipeline(network, diffusers.DDPMScheduler()).save_pretrained(path)
    return path


@pytest.fixture
def base(folder, monkeypatch):
    monkeypatch.setattr(pretrained, "FAMILIES", [*pretrained.FAMILIES, PixArt])
    return folder


def assert_same_noise(model, pipeline):
    x, t = inputs(model)
    expected = pipeline.backbone(x, timestep=t - 1).sample
    torch.testing.assert_close(model.predict("noise", x, t), expected, atol=1e-4, rtol=0)
    with model.at(0):
        assert (model.predict("noise", x, t) - expected).abs().max() > 1e-2


def test_it_is_refused_until_it_is_registered(folder):
    with pytest.raises(ss.UserError, match=f"a pipeline of {NETWORK}. Those that load are: UNet2DModel"):
        ss.load(folder)


def test_a_lora_trains_exports_and_loads(base, captioned, tmp_path):
    run = adapt("lora", base, tmp_path / "run", f"data.path={captioned}")
    model = ss.load(run.path, device="cpu")
    [lora] = model.stack
    assert len(lora.layers) == 5
    assert lora.sites == ["adaln_single.linear"]
    assert lora.fade is None

    export = ss.export(run.path, tmp_path / "export").path
    arguments = (*inputs(model), torch.tensor([0, 1, -1]))
    assert torch.equal(ss.load(export, device="cpu")(*arguments), model(*arguments))

    pipeline = PixelPipeline.from_pretrained(base)
    code = (export / "README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(code, {"peft": peft, "pipeline": pipeline, "THIS_FOLDER": export})
    assert_same_noise(model, pipeline)

    merged = ss.export(run.path, tmp_path / "merged", merge=True).path
    assert_same_noise(model, PixelPipeline.from_pretrained(merged / "base"))


@pytest.mark.parametrize("task", ["adapter", "controlnet"])
def test_other_adapters_train_on_it(task, base, captioned, tmp_path):
    model = ss.load(adapt(task, base, tmp_path, f"data.path={captioned}").path, device="cpu")
    x, t = inputs(model)
    condition = model.derive(x.tanh(), {"control": x.tanh()})
    assert (model(x, t, condition) - ss.load(base, device="cpu")(x, t)).abs().max() > 1e-3
