"""Models, configurations and checkpoints as people have them."""

import collections
import copy
import dataclasses
import io
import pickle
import types
import zipfile

import numpy as np
import pytest
from helpers import assert_close, bfloat16, bits, noise, snapshot
from test_cpu import calls

from numba_optim import Adam, AdamW, CheckpointError, LoadResult, RAdam, minimize, schedules

Pair = collections.namedtuple("Pair", "w b")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    b: object = None
    eps: float = 1e-5
    shape: tuple = (2, 3)
    activation: object = np.tanh


def model(value):
    layers = [Layer(np.full(2, value)), Layer(np.full(1, value), np.full((), value))]
    return types.MappingProxyType({"layers": layers, "unused": None})


def test_mappings_dataclasses_and_none(backend):
    opt = Adam(model(0.0), lr=1.0, target=backend.target)
    assert list(opt.state) == ["layers/0/w", "layers/1/w", "layers/1/b"]
    filtered = [Layer(np.ones(2), None, None, None, None), {"w": [1.0], "b": 1.0}]
    for grads in (model(1.0), model(1.0), {"layers": filtered}):
        opt.step(grads)
    assert_close([*opt.params["layers"][0].w, opt.params["layers"][1].b], [-3] * 3, 1e-7)
    before, ones = opt.state_dict(), model(1.0)["layers"]
    for grads, name in [
        ({"layers": ones, "unused": np.ones(1)}, "unused"),
        ({"layers": [Layer(np.ones(2), np.ones(1)), ones[1]]}, "layers/0/b"),
        ({"layers": [Layer(np.ones(2), eps=0.3), ones[1]]}, "layers/0/eps"),
    ]:
        with pytest.raises(ValueError, match=f"'{name}' is no parameter"):
            opt.step(grads)
    assert bits(opt.state_dict()) == bits(before)


def test_they_take_the_fast_path():
    opt, grads = Adam(model(0.0)), model(1.0)
    opt.step(grads)
    assert calls(lambda: opt.step(grads)) < 12


def test_a_dataclass_in_minimize():
    result = minimize(
        lambda x: (x.w @ x.w, Layer(2 * x.w)), Layer(np.ones(2)), jac=True, lr=0.1, gtol=1e-6
    )
    assert (result.success, type(result.x), result.x.eps) == (True, Layer, 1e-5)


def test_namedtuples_by_field():
    opt = Adam({"l": Pair(np.zeros(1), np.zeros(1))}, lr=1.0, lr_scale={"*/b": 2.0})
    assert opt.param_groups[1]["params"] == ["l/1"]
    opt.step({"l": collections.namedtuple("Other", "b w")([1.0], [-1.0])})
    assert_close(np.concatenate(opt.params["l"]), [1, -2], 1e-7)
    assert Adam(Pair(noise(1), noise(1)), groups=[{"params": ["w"]}]).param_groups[1]["params"] == [
        "0"
    ]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_container_that_holds_its_optimizer(duplicate):
    original = collections.UserDict(w=np.zeros(1)), collections.OrderedDict(w=np.zeros(1))
    for container in original:
        container.opt = Adam(container, lr=1.0)
        container.opt.step({"w": [1.0]})
        twin = duplicate(container)
        twin.opt.step({"w": [1.0]})
        assert_close([container["w"], twin["w"]], [[-1], [-2]], 1e-7)


@pytest.mark.peers
def test_an_equinox_module():
    import equinox as eqx
    import jax

    layers = [
        eqx.nn.MLP(3, 4, 8, 1, key=jax.random.key(0)),
        eqx.nn.LayerNorm(4),
        eqx.nn.Dropout(0.0),
    ]
    net = jax.tree.map(lambda x: np.array(x) if eqx.is_array(x) else x, eqx.nn.Sequential(layers))
    value_and_grad = eqx.filter_value_and_grad(lambda net: ((net(np.ones(3, "f4")) - 1) ** 2).sum())
    opt, losses = AdamW(net, lr=0.05, weight_decay={"*/bias": 0.0}), []
    for _ in range(40):
        loss, grads = value_and_grad(net)
        opt.step(grads)
        losses.append(loss)
    assert losses[-1] < losses[0] / 20
    assert calls(lambda: opt.step(grads)) < 12


@pytest.mark.examples
def test_omegaconf(tmp_path):
    from omegaconf import OmegaConf

    config = OmegaConf.create(
        "{betas: [0.8, 0.9], bounds: [0, null], state_dtype: [float32, float64], target: [cpu],"
        " seed: 3.0, groups: [{params: [b], bounds: [[0, 1], 5]}]}"
    )
    opt = Adam({"w": np.zeros(2), "b": np.zeros(2)}, **config)
    opt.param_groups[0]["betas"] = config.betas
    opt.step({"w": [1, 1], "b": [1, 1]})
    opt.save(tmp_path / "file")
    assert opt.params["b"].tolist() == [0, 1]
    assert b"omegaconf" not in pickle.dumps(opt)
    assert Adam({"w": np.zeros(1)}, OmegaConf.create({"w": 0.5})).param_groups[1]["lr"] == 0.5
    assert schedules.cosine(1.0, steps=1e4)(5000) == pytest.approx(0.5)
    with pytest.raises(TypeError, match=r"1\.0e-3"):
        Adam(np.zeros(1), lr="1e-3")


def trained(optimizer=Adam, dtype="f4", shapes=(("body", 3), ("head", 2)), **options):
    opt = optimizer({name: noise(size, dtype) for name, size in shapes}, 0.1, **options)
    opt.step({name: noise(size, dtype, 1) for name, size in shapes})
    return opt


def saved(opt, **more):
    opt.save(file := io.BytesIO(), **more)
    return file


def test_file_objects_and_extra():
    opt, loaded = trained(), Adam({"body": noise(3), "head": noise(2)})
    random = np.random.default_rng(0).bit_generator.state
    extra = {"epoch": np.int64(3), "random": random, "log": [{"loss": noise(2, bfloat16)}, None]}
    result = loaded.load(file=saved(opt, extra=extra))
    assert (type(result), result.missing, result.unexpected) == (LoadResult, [], [])
    assert bits(result.extra) == bits({**extra, "epoch": 3})
    assert snapshot(loaded) == snapshot(opt)
    for wrong in ({"f": print}, {"a": np.array([{}])}, {"k": {1: 2}}, [1]):
        with pytest.raises(TypeError, match="extra"):
            opt.save(file := io.BytesIO(), extra=wrong)
        assert not file.getvalue()


@pytest.mark.parametrize("how", ["note", "comment", "again", "in a folder"])
def test_a_checkpoint_that_another_program_has_touched(how, tmp_path):
    opt, loaded, path = trained(), Adam({"body": noise(3), "head": noise(2)}), tmp_path / "file"
    opt.save(path)
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "a" if how in ("note", "comment") else "w") as new,
    ):
        for name in old.namelist() * (new.mode == "w"):
            new.writestr("run/" * (how != "again") + name, old.read(name))
        if how == "note":
            new.writestr("README.txt", "the best run so far")
        new.comment = b"the best run" if how == "comment" else old.comment
    loaded.load(path)
    assert snapshot(loaded) == snapshot(opt)
    values = opt.params["head"].tobytes()
    path.write_bytes(path.read_bytes().replace(values, values[::-1]))
    with pytest.raises(CheckpointError, match="damaged"):
        loaded.load(path)


def test_other_groups_without_their_options():
    opt, regrouped = trained(), trained(groups=[{"params": ["head"], "lr": 0.7}])
    regrouped.load(saved(opt), options=False)
    assert (snapshot(regrouped), regrouped.param_groups[1]["lr"]) == (snapshot(opt), 0.7)


def test_loading_what_fits(backend):
    old = trained(AdamW, "f2", (("body", 3), ("head", 2), ("gone", 1)), amsgrad=True, eps=0.5)
    for source in ("file", "dict"):
        new = backend.make(RAdam, {"body": np.ones(3), "head": np.ones(5), "added": np.ones(1)})
        result = (
            new.load(saved(old), strict=False)
            if source == "file"
            else new.load_state_dict(old.state_dict(), strict=False)
        )
        assert result.missing == ["head", "added"]
        assert result.unexpected == [
            "body/max_exp_avg_sq",
            *["body/master"] * (source == "dict"),
            "head",
            "gone",
        ]
        assert [state["step"] for state in new.state.values()] == [1, 0, 0]
        assert (new.steps, new.param_groups[0]["eps"], np.asarray(new.params["head"]).min()) == (
            1,
            1e-8,
            1,
        )
        assert_close(new.state["body"]["exp_avg"], old.state["body"]["exp_avg"], 0)
        assert_close(
            new.params["body"], old.state["body"]["master"] if source == "file" else [1] * 3, 0
        )


def test_a_partial_load_is_all_or_nothing():
    old, new = trained(dtype="f8"), trained(dtype="f2")
    old.params["head"][1] = 1e6
    before = snapshot(new)
    with pytest.raises(CheckpointError, match="'head' does not fit in float16"):
        new.load(saved(old), strict=False)
    assert snapshot(new) == before
