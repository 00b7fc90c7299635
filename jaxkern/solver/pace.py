"""How the host driver sizes its working sets.

Every choice follows from counts, never from a clock, so a fit gives the same result each time.
"""

import dataclasses
import math
from typing import NamedTuple

from jaxkern.solver.working_set import sizes

# Variables that are visited between two looks at the progress.
_WINDOW = 4096
# A size takes time to compile, which a solve does not earn back if it is short or nearly done.
# These count visits to variables.
_FIRST_GROWTH, _NEARLY_DONE = 4096, 8192
# Above this curvature, relative to the diagonal, a problem is well conditioned.
_FLAT = 0.1
# The share of the free variables that a grown working set holds, since fewer will be free at the
# end, and its places for others.
_HELD, _SPARE = 0.9, 256
# A smaller working set is taken again once it has this many times the places that it needs.
_ROOMY = 1.2


class Progress(NamedTuple):
    """The state of a solve between two rounds."""

    rounds: int
    violation: float
    n_free: int
    n_support: int
    curvature: float


@dataclasses.dataclass
class Pace:
    """Working sets grow when progress is slow and more variables are free than one holds.

    Such a problem is badly conditioned across working sets, and no work inside a small one helps.
    """

    tol: float
    first: int
    _since: Progress | None = None

    def __post_init__(self) -> None:
        self.size = self.first

    def observe(self, now: Progress) -> None:
        """Choose the size of the next working sets."""
        before = self._since
        # The violation cannot fall before every free variable has had its turn.
        if before and (now.rounds - before.rounds) * self.size < max(2 * now.n_free, _WINDOW):
            return
        self._since, needed = now, _HELD * now.n_free + _SPARE

        def holding(count: float) -> int:
            return next((size for size in sizes() if size >= max(count, self.first)), sizes()[-1])

        if before and now.rounds * self.first >= _FIRST_GROWTH and self._is_slow(before, now):
            self.size = max(self.size, holding(needed))
        self.size = min(self.size, holding(_ROOMY * needed))

    def _is_slow(self, before: Progress, now: Progress) -> bool:
        visits = (now.rounds - before.rounds) * self.size
        # While support vectors are still being found, the violation says nothing.
        if now.n_support - before.n_support > visits / 4 or now.curvature > _FLAT:
            return False
        rate = math.log(before.violation / now.violation) / visits
        return math.log(now.violation / self.tol) > rate * _NEARLY_DONE
