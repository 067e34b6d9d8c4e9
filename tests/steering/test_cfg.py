import pytest
import torch

import scoresteer as ss

X, LABELS = torch.linspace(-2, 2, 6).reshape(3, 2), torch.arange(3)


@pytest.mark.parametrize("scale", [0, 1, 2.5])
@pytest.mark.parametrize(
    "t", [torch.tensor(0.6), torch.tensor([0.3, 0.6, 0.9])], ids=["shared", "per sample"]
)
def test_guided_score(mixture, scale, t):
    toy = mixture()
    null, conditional = toy.predict("score", X, t), toy.predict("score", X, t, LABELS)
    guided = ss.steering.CFG(toy, scale).predict("score", X, t, LABELS)
    torch.testing.assert_close(guided, null + scale * (conditional - null), atol=1e-4, rtol=1e-4)


def test_interval_is_in_noise_levels(mixture):
    toy = mixture()
    t = toy.schedule.time(torch.tensor([0.4, 1.0, 3.0]))
    guided = ss.steering.CFG(toy, 3, interval=(0.5, 2))(X, t, LABELS)
    torch.testing.assert_close(guided[[0, 2]], toy(X, t, LABELS)[[0, 2]])
    torch.testing.assert_close(guided[1], ss.steering.CFG(toy, 3)(X, t, LABELS)[1])


@pytest.mark.parametrize(
    ("scale", "interval", "condition", "batches"),
    [
        (2, None, LABELS, [6, 6, 6, 6]),
        (1, None, LABELS, [3, 3, 3, 3]),
        (0, None, LABELS, [3, 3, 3, 3]),
        (2, None, None, [3, 3, 3, 3]),
        (2, (0.5, 5), LABELS, [3, 6, 6, 3]),  # the levels are about 999, 3, 1 and 1/3
    ],
)
def test_one_call_per_step_and_no_idle_branch(mixture, scale, interval, condition, batches):
    toy, seen = mixture(), []
    toy.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    ss.sample(ss.steering.CFG(toy, scale, interval), 3, condition, steps=4)
    assert seen == batches


@pytest.mark.parametrize("arguments", [(-1,), (float("nan"),), (2, (3, 1))])
def test_out_of_range(mixture, arguments):
    with pytest.raises(ss.UserError):
        ss.steering.CFG(mixture(), *arguments)
