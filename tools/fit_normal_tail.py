"""Fit the two polynomials for Φ(-a) in shared_kernels/math/primitives.py and print them.

Each fit is a linear program that minimises the largest relative error of Φ(-a), weighted like the
accuracy table in docs/numerics.md.
"""

import numpy as np
from scipy.optimize import linprog
from scipy.special import erfcx, log_ndtr


def minimax(basis: np.ndarray, target: np.ndarray, allowed: np.ndarray) -> tuple[float, np.ndarray]:
    """The least `error` with |basis @ c - target| ≤ error * allowed, and that `c`."""
    unit = 1e6  # errors in millionths, to stay clear of the solver's tolerances
    size = np.abs(basis).max(axis=0)
    scaled, slack = unit * basis / size, -allowed[:, None]
    result = linprog(
        c=[0] * len(size) + [1],
        A_ub=np.block([[scaled, slack], [-scaled, slack]]),
        b_ub=unit * np.concatenate([target, -target]),
        bounds=(None, None),
    )
    return result.x[-1] / unit, result.x[:-1] / size


def normal_tail(k: float = 0.34375, terms: int = 7) -> tuple[float, np.ndarray]:
    """Φ(-a) = exp(-a²/2)·t·P(t) with t = 1 / (1 + k·a). Of the multiples of 1/64, this k is best.

    float32 allows 25 times the error once GELU and its slope are below 0.01, from a = 3.2 on.
    """
    a = np.linspace(0, 13, 2000)
    exact = 0.5 * erfcx(a / np.sqrt(2))
    basis = (1 / (1 + k * a))[:, None] ** np.arange(terms, 0, -1) / exact[:, None]
    return minimax(basis, np.ones_like(a), np.where(a < 3.2, 1.0, 25.0))


def fast_normal_tail(degree: int = 8) -> tuple[float, np.ndarray]:
    """Φ(-a) = 2^P(a), for 16-bit results.

    From a = 5 on float16 has few bits left, and bfloat16 allows 8 times the error. From 11.8 on the
    result is below 2^-100 and only has to keep falling.
    """
    a = np.linspace(0, 14, 2000)
    basis = a[:, None] ** np.arange(degree, -1, -1) * np.log(2)
    return minimax(basis, log_ndtr(-a), np.select([a < 5, a < 11.8], [1.0, 8.0], 2000.0))


if __name__ == "__main__":
    for fit in (normal_tail, fast_normal_tail):
        error, coefficients = fit()
        print(f"{fit.__name__}: relative error {error:.1e}; highest power first:")
        print(*coefficients.astype(np.float32))
