import json
import math

import pytest
import torch
from diffusers.guiders import AdaptiveProjectedGuidance

import scoresteer as ss
from scoresteer.diffusion import Flow
from scoresteer.steering.apg import APG
from tests.support import cli

LABELS = torch.arange(3)


class Toy(ss.Denoiser):
    """Images whose estimate depends on the input, the time and the label."""

    def __init__(self, side=4):
        super().__init__(Flow(), (3, side, side), ["a", "b", "c"])

    def forward(self, x, t, condition=None):
        label = torch.full((len(x),), -1) if condition is None else condition
        return torch.sin(x + label.view(-1, 1, 1, 1) + t.view(-1, 1, 1, 1).to(x)) + 0.3


def images(side=4, seed=0):
    return torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("eta", "max_rms", "momentum"), [(0, None, 0), (0.5, 0.9, 0), (0, 0.9, -0.5), (1, None, -0.75)]
)
def test_it_agrees_with_diffusers_along_a_path(eta, max_rms, momentum):
    toy = Toy()
    ours = APG(toy, 5, eta=eta, max_rms=max_rms, momentum=momentum)
    theirs = AdaptiveProjectedGuidance(
        guidance_scale=4,
        adaptive_projected_guidance_momentum=momentum or None,
        adaptive_projected_guidance_rescale=(max_rms or 0) * math.sqrt(48),
        eta=eta,
        use_original_formulation=True,  # the paper's, which starts from the conditional estimate
    )
    for step, t in enumerate(torch.tensor([0.9, 0.6, 0.3])):
        x = images(seed=step)
        theirs.set_state(step, 3, t)
        theirs.prepare_inputs({})
        torch.testing.assert_close(ours(x, t, LABELS), theirs.forward(toy(x, t, LABELS), toy(x, t)).pred)


@pytest.mark.parametrize("scale", [0, 1, 3])
@pytest.mark.parametrize("t", [torch.tensor(0.6), torch.tensor([0.2, 0.6, 0.9])], ids=["shared", "own"])
def test_with_all_of_the_parallel_part_it_is_cfg(scale, t):
    expected = ss.steering.CFG(Toy(), scale, (0.5, 5))(images(), t, LABELS)
    torch.testing.assert_close(APG(Toy(), scale, (0.5, 5), eta=1)(images(), t, LABELS), expected)


@pytest.mark.parametrize("side", [4, 64])
def test_by_default_it_adds_nothing_along_the_conditional_estimate_at_any_size(side):
    toy, x, t = Toy(side), images(side), torch.tensor(0.5)
    conditional = toy(x, t, LABELS)

    def along(guided):
        return torch.cosine_similarity(
            (guided(x, t, LABELS) - conditional).flatten(1), conditional.flatten(1)
        )

    assert along(APG(toy, 4)).abs().max() < 1e-5
    assert along(ss.steering.CFG(toy, 4)).min() > 0.2


@pytest.mark.parametrize("sampler", ["multistep", "heun"])
@pytest.mark.parametrize(("steps", "interval"), [(1, None), (6, None), (6, (0.5, 3))])
def test_momentum_never_passes_from_one_batch_to_the_next(sampler, steps, interval):
    guided = APG(Toy(), 3, interval, momentum=-0.5)
    whole = ss.sample(guided, 3, LABELS, steps, sampler=sampler)
    torch.testing.assert_close(ss.sample(guided, 3, LABELS, steps, sampler=sampler, batch_size=2), whole)


def test_the_command_takes_it_with_its_options(tiny_run, tmp_path):
    line = "sample", tiny_run.path, "--out", tmp_path, "--n", 2, "--method", "apg", "--option"
    with pytest.raises(ss.UserError, match="eta='2': it should be less than or equal to 1"):
        cli(*line, "eta=2")
    summary = json.loads(cli(*line, "momentum=-0.5", "--json"))
    assert summary["scale"] == 2 and summary["convention"] == APG.convention
    assert summary["method"].items() >= {"name": "apg", "eta": 0, "max_rms": None, "momentum": -0.5}.items()
