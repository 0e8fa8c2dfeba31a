"""The callbacks of heat_equation.yaml."""

import numpy as np


def diffuse(value, at, data):
    kx, ky, kz = at.freq
    return value * np.exp(-data["t"] * (kx * kx + ky * ky + kz * kz))


def weigh_planes(value, at, data):
    weights = data["weights"]
    return value * weights[at.index[0] % len(weights)]
