"""The von Mises distribution of an angle in radians, such as a wind's direction or the time of day."""

import numpy as np
from scipy.special import i0e

import emserve


class VonMises(emserve.Distribution):
    name = "von_mises"
    parameters = {"direction": "real", "concentration": "positive"}

    def log_density(self, x, direction, concentration):
        return concentration * (np.cos(x - direction) - 1) - np.log(2 * np.pi * i0e(concentration))
