"""Loading checkpoints as people have them: from other files, groups and models."""

import io
import zipfile

import numpy as np
import pytest
from helpers import assert_close, bfloat16, bits, noise, snapshot

from numba_optim import Adam, AdamW, CheckpointError, LoadResult, RAdam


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
