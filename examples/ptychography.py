"""Ptychography: recover a complex image from the diffraction patterns of overlapping windows."""

import numpy as np
from matplotlib.figure import Figure

from numba_optim import Adam, Patch, schedules

SIZE, WINDOW, EPOCHS = 80, 32, 60
random = np.random.default_rng(0)
row, column = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
ring = np.abs(np.hypot(row, column) - 0.6) < 0.15
image = (0.5 + 0.5 * ring) * np.exp(1j * np.sin(3 * row) * np.cos(2 * column))
probe = np.exp(2j * np.pi * random.random((WINDOW, WINDOW)))
corners = range(0, SIZE - WINDOW + 1, 6)
windows = [np.s_[y : y + WINDOW, x : x + WINDOW] for y in corners for x in corners]
measured = [np.abs(np.fft.fft2(probe * image[window], norm="ortho")) for window in windows]

found, losses = np.full((SIZE, SIZE), 0.7, np.complex64), np.zeros(EPOCHS)
lr = schedules.cosine(0.05, steps=EPOCHS * len(windows))
# A specimen only absorbs, so its modulus is at most 1.
opt = Adam(found, lr, betas=(0.5, 0.99), complex_moment="modulus", max_abs=1.0)
for epoch in range(EPOCHS):
    for k in random.permutation(len(windows)):
        wave = np.fft.fft2(probe * found[windows[k]], norm="ortho")
        residual = wave - measured[k] * np.exp(1j * np.angle(wave))
        opt.step(Patch(windows[k], probe.conj() * np.fft.ifft2(residual, norm="ortho")))
        losses[epoch] += np.sum(np.abs(residual) ** 2)

inner = np.s_[12:-12, 12:-12]  # the rim is seen by too few windows
found = found * np.exp(1j * np.angle(np.vdot(found[inner], image[inner])))  # up to one phase
figure = Figure(figsize=(9, 5.5), layout="constrained")
axes = figure.subplot_mosaic("abe;cde")
for keys, name, z in (("ac", "true", image), ("bd", "recovered", found)):
    axes[keys[0]].imshow(np.abs(z), vmin=0, vmax=1)
    axes[keys[1]].imshow(np.angle(z), vmin=-np.pi, vmax=np.pi, cmap="twilight")
    for key, part in zip(keys, ("magnitude", "phase"), strict=True):
        axes[key].set(title=f"{name} {part}", xticks=[], yticks=[])
axes["e"].semilogy(losses)
axes["e"].set(xlabel="epoch", title="loss")
figure.savefig("ptychography.png")

error = np.linalg.norm((found - image)[inner]) / np.linalg.norm(image[inner])
print(f"the relative error is {error:.1e}; the picture is in ptychography.png")
assert error < 1e-2
