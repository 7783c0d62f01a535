"""The optimizers as their papers write them, in float64. It imports nothing from the package."""

import numpy as np


class Reference:
    """One real parameter."""

    def __init__(self, name, p, lr=1e-3, **options):
        self.name, self.lr, self.options = name, lr, options
        self.p = np.array(p, np.float64)
        self.m, self.v, self.peak = (np.zeros_like(self.p) for _ in range(3))
        self.t = 0

    def step(self, grad, rows=...):
        option = self.options.get
        beta1, beta2 = option("betas", (0.9, 0.999))
        eps = option("eps", 1e-8)
        decay = option("weight_decay", 1e-2 if self.name == "AdamW" else 0.0)
        decoupled = option("decoupled_weight_decay", self.name != "Adam")
        lr = (self.lr(self.t) if callable(self.lr) else self.lr) * option("lr_scale", 1.0)
        self.t = t = self.t + 1

        p, g = self.p[rows], np.array(grad, np.float64)
        lr = np.broadcast_to(lr, self.p.shape)[rows]
        before = [array.copy() for array in (self.p, self.m, self.v, self.peak)]
        if option("max_grad_value"):
            g = np.clip(g, -option("max_grad_value"), option("max_grad_value"))
        if option("maximize"):
            g = -g
        if not decoupled:
            g = g + decay * p
        m = self.m[rows] = beta1 * self.m[rows] + (1 - beta1) * g
        v = self.v[rows] = beta2 * self.v[rows] + (1 - beta2) * g**2
        if option("amsgrad"):
            v = self.peak[rows] = np.maximum(self.peak[rows], v)
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)

        if self.name == "TransformersAdamW":
            correction = (
                np.sqrt(1 - beta2**t) / (1 - beta1**t) if option("correct_bias", True) else 1
            )
            p = p - lr * correction * m / (np.sqrt(v) + eps)
            p = p - lr * decay * p
            factor = (1 - lr * decay) * lr * correction * (1 - beta1**t) / (np.sqrt(v) + eps)
        else:
            if option("eps_placement") == "raw":
                gain = np.sqrt(1 - beta2**t) / (np.sqrt(v) + eps)
            else:
                gain = 1 / (np.sqrt(v_hat) + eps)
            if self.name == "RAdam":
                top = 2 / (1 - beta2) - 1
                rho = top - 2 * t * beta2**t / (1 - beta2**t)
                if rho > 5:
                    gain *= np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
                else:
                    gain = 1.0
            factor = lr * gain
            p = p - factor * m_hat - (lr * decay * p if decoupled else 0)
        if np.any(option("l1", 0)):
            l1 = np.broadcast_to(option("l1"), self.p.shape)[rows]
            p = np.sign(p) * np.maximum(np.abs(p) - l1 * factor, 0)

        low, high = option("bounds") or (None, None)
        if low is not None:
            p = np.maximum(p, np.broadcast_to(low, self.p.shape)[rows])
        if high is not None:
            p = np.minimum(p, np.broadcast_to(high, self.p.shape)[rows])
        self.p[rows] = p
        for array, old in zip((self.p, self.m, self.v, self.peak), before, strict=True):
            np.copyto(array, old, where=option("frozen", False))
