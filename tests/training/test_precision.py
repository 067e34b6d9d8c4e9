"""`trainer.precision` decides the arithmetic, whatever the hardware."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import scoresteer as ss
from scoresteer.lightning_modules.learned_h import LearnedH
from scoresteer.networks.predictor import LogH
from tests.support import assert_identical, train
from tests.training.test_objective import MLP, batches, own_trainer

SHORT = ["trainer.max_steps=2", "evaluation.every=0"]


class Products(TorchDispatchMode):
    """Notes the dtypes of matrix products. Only Muon's are `baddbmm`."""

    def __init__(self):
        super().__init__()
        self.dtypes = {torch.ops.aten.baddbmm: set(), torch.ops.aten.addmm: set()}
        self.muon, self.network = self.dtypes.values()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in self.dtypes:
            self.dtypes[function.overloadpacket].add(args[1].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_the_network_and_muon_follow_the_setting(mixture, monkeypatch, native, precision, dtype):
    monkeypatch.delenv("SCORESTEER_BF16", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    model = ss.NetworkDenoiser(MLP(label=3), (2,))
    model.autocast = torch.bfloat16  # as `ss.load` leaves it
    with Products() as products:
        trainer = own_trainer(max_steps=1, precision=precision)
        trainer.fit(ss.ConditionalDSM(model), batches(*mixture().draw(8), size=8))
    assert products.muon == products.network == {dtype}


@pytest.mark.parametrize(("switch", "precision"), [("0", "32-true"), ("1", "bf16-mixed")])
def test_the_environment_decides_what_auto_means(tiny_shards, tmp_path, monkeypatch, switch, precision):
    stated = train(tiny_shards, tmp_path / "stated", *SHORT, f"trainer.precision={precision}")
    monkeypatch.setenv("SCORESTEER_BF16", switch)
    auto = train(tiny_shards, tmp_path / "auto", *SHORT, "trainer.precision=auto")
    assert_identical(auto, stated)
    assert ss.load(auto.path).autocast == (torch.bfloat16 if switch == "1" else None)
    monkeypatch.setenv("SCORESTEER_BF16", "yes")
    with pytest.raises(ss.UserError, match="SCORESTEER_BF16 is 'yes'"):
        ss.load(auto.path)


def test_a_reward_for_h_is_not_rounded(mixture):
    direction = torch.tensor([30.1, -17.3])
    module = LearnedH(LogH((2,), mixture().schedule), lambda x: x @ direction)
    x = mixture().draw(8)[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = module.log_weights(x)
    torch.testing.assert_close(found[:, 0], x @ direction)
