"""Select the compute budget for each frame from the measured load."""

import math

from spudsort.sorting.sorter import ComputeBudget

MAX_FULL_BUDGET_LOAD = 0.9
REDUCED_BUDGET_HOLD_S = 5.0
LOAD_TIME_CONSTANT_S = 1.0


class BudgetPolicy:
    def __init__(self) -> None:
        self.load = 0.0  # the smoothed fraction of time spent processing frames
        self._updated_at_s: float | None = None
        self._reduced_until_s = -math.inf

    def select_budget(self, now_s: float, *, busy_s: float, overheated: bool, obstructed: bool) -> ComputeBudget:
        """Update `load` with `busy_s`, the duration of the previous iteration, and return the budget at `now_s`.

        With an `obstructed` lens the belt is still tracked, but no tuber is graded, so none is recorded as good.
        """
        interval_s = 0 if self._updated_at_s is None else now_s - self._updated_at_s
        self._updated_at_s = now_s
        self.load += (min(busy_s, interval_s) - self.load * interval_s) / (LOAD_TIME_CONSTANT_S + interval_s)
        if self.load > MAX_FULL_BUDGET_LOAD or overheated:
            self._reduced_until_s = now_s + REDUCED_BUDGET_HOLD_S
        if obstructed:
            return ComputeBudget.NONE
        return ComputeBudget.REDUCED if now_s < self._reduced_until_s else ComputeBudget.FULL
