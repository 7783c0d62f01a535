"""Packed state beside float32 state and bitsandbytes' Adam8bit: error, memory, time and losses.

Usage: python asv_bench/compare_packed.py
"""

import contextlib
import functools
import io
import os
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import bitsandbytes
import numpy as np
import torch
from racing import duration, race, ratio

import numba_optim
import numba_optim.torch

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
KINDS = {
    "float32": numba_optim.torch.Adam,
    "packed": functools.partial(numba_optim.torch.Adam, state_dtype="packed"),
    "Adam8bit": bitsandbytes.optim.Adam8bit,
}


def final_rms(make, decades):
    """A noisy quadratic whose gradients' scales are spread over so many decades."""
    torch.manual_seed(0)
    p, scale = torch.randn(8192, requires_grad=True), 10 ** (-decades * torch.rand(8192))
    opt = make([p], lr=0.02, eps=1e-20 if decades == 20 else 1e-8)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 1500)
    for _ in range(1500):
        p.grad = scale * (p.detach() + torch.randn(8192))
        opt.step()
        scheduler.step()
    return p.detach().square().mean().sqrt().item()


def stepper(make, size):
    p = torch.randn(size, requires_grad=True)
    p.grad, opt = torch.randn(size), make([p])
    opt.step()
    step = lambda: opt.step()  # noqa: E731, PLW0108
    step.bytes = sum(getattr(value, "nbytes", 0) for value in opt.state[p].values()) / size
    return step


def transformer_loss(make):
    """Two layers, on the characters of a module of Python's standard library."""
    torch.manual_seed(0)
    text, nn = torch.tensor(list(Path(textwrap.__file__).read_bytes())), torch.nn
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    net = nn.ModuleList(
        [
            nn.Embedding(256, 32),
            nn.Embedding(32, 32),
            nn.TransformerEncoder(layer, 2),
            nn.Linear(32, 256),
        ]
    )
    opt, losses = make(net.parameters(), lr=5e-3), []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 400)
    mask = nn.Transformer.generate_square_subsequent_mask(32)
    for _ in range(400):
        batch = text[torch.randint(len(text) - 33, (16, 1)) + torch.arange(33)]
        logits = net[3](net[2](net[0](batch[:, :-1]) + net[1].weight, mask))
        loss = nn.functional.cross_entropy(logits.mT, batch[:, 1:])
        opt.zero_grad()
        loss.backward()
        opt.step()
        scheduler.step()
        losses.append(loss.item())
    return np.mean(losses[-50:])


def example(name, **options):
    """The last line that an example prints, with these options added to its optimizer."""
    construct, printed = numba_optim.Optimizer.__init__, io.StringIO()
    with (
        mock.patch.object(
            numba_optim.Optimizer, "__init__", functools.partialmethod(construct, **options)
        ),
        mock.patch.object(sys, "argv", [name]),
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(printed),
    ):
        found = runpy.run_path(os.fspath(EXAMPLES / name), run_name="__main__")
    return printed.getvalue().splitlines()[-1], found.get("losses", [None])[-1]


for decades in (0, 6, 20):
    errors = {name: final_rms(make, decades) for name, make in KINDS.items()}
    print(
        f"{decades} decades, error over float32's:",
        *(f"{n} {e / errors['float32']:.2f};" for n, e in errors.items()),
    )
for size in (10**4, 2**22):
    steps = {name: stepper(make, size) for name, make in KINDS.items()}
    for name, times in (raced := race(steps, rounds=7, seconds=0.1)).items():
        took = f"{duration(np.median(times))}, {ratio(times, raced['float32'])}"
        print(f"{size:,} elements, {name}: {steps[name].bytes:.2f} bytes an element, {took}")
for name in ("float32", "packed"):
    print(f"{name}: the transformer ends at {transformer_loss(KINDS[name]):.3f}")
    for script in ("train_digits.py", "ptychography.py"):
        print(f"{name}:", *example(script, state_dtype=name))
