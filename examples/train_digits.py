"""Train a small network on handwritten digits, with gradients written by hand in NumPy.

The data are scikit-learn's bundled copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from numba_optim import Adam, AdamW, RAdam, TransformersAdamW, schedules

OPTIMIZERS = {"adamw": AdamW, "adam": Adam, "radam": RAdam, "transformers_adamw": TransformersAdamW}
BATCH = 64


def forward(params, x):
    hidden = np.maximum(x @ params["hidden"]["w"] + params["hidden"]["b"], 0)
    return hidden, hidden @ params["out"]["w"] + params["out"]["b"]


def loss_and_gradients(params, x, labels):
    hidden, logits = forward(params, x)
    logits -= logits.max(axis=1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    d_logits = (np.exp(log_p) - np.eye(10, dtype=x.dtype)[labels]) / len(x)
    d_hidden = d_logits @ params["out"]["w"].T * (hidden > 0)
    return -log_p[np.arange(len(x)), labels].mean(), {
        "hidden": {"w": x.T @ d_hidden, "b": d_hidden.sum(axis=0)},
        "out": {"w": hidden.T @ d_logits, "b": d_logits.sum(axis=0)},
    }


def layer(random, inputs, outputs):
    weights = random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
    return {"w": weights.astype(np.float32), "b": np.zeros(outputs, np.float32)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--target", default="auto", help="auto, cpu, hip or cuda")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--plot", default="digits_loss.png")
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
    )
    random, batches = np.random.default_rng(0), len(x) // BATCH
    params = {"hidden": layer(random, 64, 256), "out": layer(random, 256, 10)}
    opt = OPTIMIZERS[arguments.optimizer](
        params,
        lr=schedules.cosine(0.02, steps=arguments.epochs * batches),
        weight_decay=1e-4,
        groups=[{"params": ["*/b"], "weight_decay": 0.0}],
        target=arguments.target,
    )

    losses = []
    for _ in (bar := trange(arguments.epochs, unit="epoch")):
        for batch in np.array_split(random.permutation(len(x)), batches):
            loss, gradients = loss_and_gradients(params, x[batch], y[batch])
            opt.step(gradients)
            losses.append(loss)
        bar.set_postfix(loss=f"{np.mean(losses[-batches:]):.4f}", refresh=False)

    figure, name = Figure(layout="constrained"), type(opt).__name__
    figure.add_subplot(xlabel="step", ylabel="training loss", title=name).semilogy(losses)
    figure.savefig(arguments.plot)
    accuracy = np.mean(forward(params, x_test)[1].argmax(axis=1) == y_test)
    print(f"{name} on {opt.target}: {accuracy:.1%} held-out accuracy; plot in {arguments.plot}")
    if accuracy < 0.97:
        raise SystemExit("that is below the expected 97%")


if __name__ == "__main__":
    main()
