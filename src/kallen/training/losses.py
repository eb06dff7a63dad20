"""Training losses: divergences between p, the normalised |f|, and a flow's density q.

Each is a function of log(p / q₀) and log(q / q₀), whose mean over points drawn from q₀ is the divergence.
All are written so that a point's gradient vanishes where p = q, so the gradient noise vanishes with the
mismatch. `xp` is the array namespace.
"""

from collections.abc import Callable
from typing import Any


def _compute_jensen_shannon(p: Any, q: Any, xp: Any) -> Any:
    mean = xp.logaddexp(p, q) - xp.log(2.0)
    return (xp.exp(p) * (p - mean) + xp.exp(q) * (q - mean)) / 2


DIVERGENCES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "exponential": lambda p, q, xp: xp.exp(p) * (p - q) ** 2,
    "kl": lambda p, q, xp: xp.exp(p) * (p - q - 1) + xp.exp(q),
    "chi2": lambda p, q, xp: (xp.exp(p - q / 2) - xp.exp(q / 2)) ** 2,
    "hellinger": lambda p, q, xp: 2 * (xp.exp(p / 2) - xp.exp(q / 2)) ** 2,
    "jeffreys": lambda p, q, xp: (xp.exp(p) - xp.exp(q)) * (p - q),
    "js": _compute_jensen_shannon,
}
