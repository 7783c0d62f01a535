"""Moving averages of the parameters."""

import numpy as np
import pytest
from helpers import assert_close, bits, noise

from numba_optim import Adam, AdamW


def test_averages(backend):
    params = {"w": np.zeros(2, "f2"), "plain": np.zeros(1)}
    opt = backend.make(Adam, params, lr=1.0, betas=(0, 0), average={"w": 0.5})
    for step, expected in enumerate([-1, -1.5, -2.625]):
        opt.param_groups[1]["average"] = 0.25 if step == 2 else 0.5
        backend.step(opt, {"w": np.ones(2, "f2"), "plain": np.ones(1)})
        assert_close(opt.state["w"]["average"], [expected] * 2, 1e-6)
    tree = opt.averaged()
    assert bits(tree) == bits(
        {"w": np.float16([-2.625] * 2), "plain": np.asarray(opt.params["plain"])}
    )
    assert tree["plain"] is not opt.params["plain"]
    assert opt.state["w"]["average"].dtype == np.float32
    opt.param_groups[1]["average"] = None
    with pytest.raises(ValueError, match="average cannot be changed"):
        opt.step(None)


@pytest.mark.peers
def test_the_average_is_torchs():
    import torch
    from torch.optim import swa_utils

    layer = torch.nn.Linear(3, 2)
    theirs = swa_utils.AveragedModel(layer, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    opt = AdamW(list(layer.parameters()), 0.1, average=0.8)
    for step in range(9):
        opt.step([noise((2, 3), seed=step), noise(2, seed=step)])
        theirs.update_parameters(layer)
    torch.testing.assert_close(opt.averaged(), [p.detach() for p in theirs.parameters()])
