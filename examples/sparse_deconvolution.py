"""Find a few stars in a blurred, noisy picture, with `l1` for exact zeros and no rate to guess."""

import numpy as np
from matplotlib.figure import Figure

from numba_optim import check_gradient, minimize

SIZE, STARS, NOISE = 64, 25, 2.0
random = np.random.default_rng(0)
sky = np.zeros((SIZE, SIZE))
sky.flat[random.choice(sky.size, STARS, replace=False)] = random.uniform(1e3, 5e3, STARS)
frequencies = np.fft.fftfreq(SIZE)[:, None] ** 2 + np.fft.rfftfreq(SIZE) ** 2
response = np.exp(-2 * (1.5 * np.pi) ** 2 * frequencies)  # of a Gaussian, 1.5 pixels wide


def blur(image):
    return np.fft.irfft2(np.fft.rfft2(image) * response, image.shape)


picture = blur(sky) + random.normal(0, NOISE, sky.shape)


def loss(image):
    residual = blur(image) - picture
    return np.sum(residual**2) / 2, blur(residual)


assert check_gradient(loss, picture, jac=True).ok
# The penalty is about four times the noise of the gradient, so noise alone lights no pixel.
result = minimize(loss, np.zeros_like(sky), jac=True, lr="auto", l1=1.5, bounds=(0, None))

figure = Figure(figsize=(13, 3.4), layout="constrained")
*panels, history = figure.subplots(1, 4)
images = {"true": sky, "measured": picture, "recovered": result.x}
for ax, (title, image) in zip(panels, images.items(), strict=True):
    ax.imshow(image, cmap="magma")
    ax.set(title=title, xticks=[], yticks=[])
result.plot(history)
figure.savefig("sparse_deconvolution.png")

print(f"{result.message} after {result.nit} steps; {np.mean(result.x == 0):.1%} of pixels are zero")
print("the picture is in sparse_deconvolution.png")
assert result.success
assert np.mean(result.x == 0) > 0.95
assert np.array_equal(result.x > 400, sky > 0)
