"""Recover a complex image from the magnitudes of its masked Fourier transforms."""

import autograd
import autograd.numpy as anp
import numpy as np
from matplotlib.figure import Figure

from numba_optim import minimize, schedules

SIZE, MASKS, STEPS = 48, 8, 400
random = np.random.default_rng(0)
row, column = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
ring = np.abs(np.hypot(row, column) - 0.6) < 0.15
image = (0.4 + 0.6 * ring) * np.exp(2j * np.sin(3 * row) * np.cos(2 * column))
masks = np.exp(2j * np.pi * random.random((MASKS, SIZE, SIZE)))


def magnitudes(z):
    return anp.abs(anp.fft.fft2(masks * z)) / SIZE


measured = magnitudes(image)
result = minimize(
    autograd.value_and_grad(lambda z: anp.sum((magnitudes(z) - measured) ** 2)),
    np.full((SIZE, SIZE), 0.5 + 0j),
    jac=True,
    conjugate_grad=True,  # autograd's convention for complex gradients
    lr=schedules.cosine(0.2, steps=STEPS),
    maxiter=STEPS,
    progress=True,
)

found = result.x * np.exp(1j * np.angle(np.vdot(result.x, image)))  # up to one overall phase
figure = Figure(figsize=(9, 5.5), layout="constrained")
axes = figure.subplot_mosaic("abe;cde")
for keys, name, z in (("ac", "true", image), ("bd", "recovered", found)):
    axes[keys[0]].imshow(np.abs(z), vmin=0, vmax=1)
    axes[keys[1]].imshow(np.angle(z), vmin=-np.pi, vmax=np.pi, cmap="twilight")
    for key, part in zip(keys, ("magnitude", "phase"), strict=True):
        axes[key].set(title=f"{name} {part}", xticks=[], yticks=[])
axes["e"].semilogy(result.history["fun"])
axes["e"].set(xlabel="step", title="loss")
figure.savefig("phase_retrieval.png")

error = np.linalg.norm(found - image) / np.linalg.norm(image)
print(f"the relative error is {error:.1e}; the picture is in phase_retrieval.png")
assert error < 1e-3
