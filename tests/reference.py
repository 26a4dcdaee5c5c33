"""The formulas, written plainly in NumPy float64."""

import numpy as np

KELLER = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS = [
    (a / 1.01, b / 1.01**3, c / 1.01**5)
    for a, b, c in [
        (8.287212, -23.595887, 17.300387),
        (4.107059, -2.947850, 0.544843),
        (3.948691, -2.908902, 0.551819),
        (3.318420, -2.488488, 0.510049),
        (2.300652, -1.668904, 0.418807),
    ]
]


def wide(tree):
    return {key: np.asarray(x, np.float64) for key, x in tree.items()}


def norm(*arrays):
    return np.sqrt(sum(np.sum(np.asarray(x, np.float64) ** 2) for x in arrays))


def shrink(x, size, limit):
    return x * (limit / size) if size > limit else x


def clip_globally(grads, limit):
    return {key: shrink(g, norm(*grads.values()), limit) for key, g in grads.items()}


def clip_leaves(grads, limit):
    return {key: shrink(g, norm(g), limit) for key, g in grads.items()}


def clip_values(grads, limit):
    return {key: np.clip(g, -limit, limit) for key, g in grads.items()}


def newton_schulz(x, table=KELLER):
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s = s / np.linalg.norm(s)
    for a, b, c in table:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def muon(weights, gradients, rate, decay=0.0, scale="spectral", normuon=False):
    weights, buffer, units = np.asarray(weights, np.float64), 0, 0
    inputs, outputs = weights.shape
    factor = (
        max(1, outputs / inputs) ** 0.5 if scale == "spectral" else 0.2 * max(weights.shape) ** 0.5
    )
    for g in gradients:
        g = np.asarray(g, np.float64)
        buffer = 0.95 * buffer + g
        step = newton_schulz(g + 0.95 * buffer)
        if normuon:
            units = 0.95 * units + 0.05 * np.mean(step**2, axis=0)
            even = step / np.sqrt(units)
            step = even * norm(step) / norm(even)
        weights = weights - rate * (factor * step + decay * weights)
    return weights


class AdamW:
    def __init__(self, weights, rate, decay=1e-4):
        self.weights, self.rate, self.decay, self.count = wide(weights), rate, decay, 0
        self.first, self.second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)

    def step(self, grads):
        self.count += 1
        for key, g in wide(grads).items():
            m = self.first[key] = 0.9 * self.first[key] + 0.1 * g
            v = self.second[key] = 0.999 * self.second[key] + 0.001 * g * g
            adam = m / (1 - 0.9**self.count) / (np.sqrt(v / (1 - 0.999**self.count)) + 1e-8)
            self.weights[key] = self.weights[key] - self.rate * (
                adam + self.decay * self.weights[key]
            )


class Scaler:
    def __init__(self, scale, interval, hysteresis=1, low=1.0, high=2.0**24):
        self.scale, self.interval, self.hysteresis = scale, interval, hysteresis
        self.low, self.high, self.clean, self.strikes = low, high, 0, 0

    def step(self, overflow):
        if overflow:
            self.clean, self.strikes = 0, self.strikes + 1
            if self.strikes >= self.hysteresis:
                self.scale = max(self.scale / 2, self.low)
        else:
            self.clean += 1
            if self.clean == self.interval:
                self.scale, self.clean, self.strikes = min(self.scale * 2, self.high), 0, 0


class Rules:
    """mixed_precision(chain(clip, adamw), loss_scale=dynamic_loss_scale(), accumulate=length)."""

    def __init__(self, adam, scaler, clip, length):
        self.adam, self.scaler, self.clip, self.length = adam, scaler, clip, length
        self.window, self.calls, self.skipped = [], 0, 0

    def step(self, scaled):
        grads = {key: g / self.scaler.scale for key, g in wide(scaled).items()}
        overflow = not norm(*grads.values()) <= np.finfo(np.float32).max
        self.scaler.step(overflow)
        self.skipped, self.calls = self.skipped + overflow, self.calls + 1
        if not overflow:
            self.window.append(grads)
        if self.calls % self.length == 0 and self.window:
            mean = {key: np.mean([g[key] for g in self.window], axis=0) for key in grads}
            self.adam.step(self.clip(mean))
            self.window = []
