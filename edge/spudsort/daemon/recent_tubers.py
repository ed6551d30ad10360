"""Buffer the most recent tubers and their images. The sorting thread writes, and others read copies."""

from collections import deque
from collections.abc import Sequence

from spudsort.sorting.sorter import GradedTuber

MAX_RECENT_TUBERS = 500  # about 27 MB with their images and the rejects
MAX_RECENT_REJECTS = 24
THROUGHPUT_WINDOW_S = 10.0
MAX_THROUGHPUT_SAMPLES = 2000  # at most one per frame of the window


class RecentTuberBuffer:
    def __init__(self, now_s: float) -> None:
        self._started_at_s = now_s
        self._tubers: deque[GradedTuber] = deque(maxlen=MAX_RECENT_TUBERS)
        self._rejects: deque[GradedTuber] = deque(maxlen=MAX_RECENT_REJECTS)
        self._throughput_samples: deque[tuple[float, int, float]] = deque(maxlen=MAX_THROUGHPUT_SAMPLES)

    def add_tubers(self, tubers: Sequence[GradedTuber], now_s: float) -> None:
        if tubers:
            self._tubers += tubers
            self._rejects += [tuber for tuber in tubers if tuber.verdict.reject]
            self._throughput_samples.append((now_s, len(tubers), sum(tuber.evidence.weight_g for tuber in tubers)))

    def get_tubers(self) -> list[GradedTuber]:
        """Return the buffered tubers, newest first."""
        return list(self._tubers)[::-1]

    def get_rejects(self) -> list[GradedTuber]:
        """Return the buffered rejects, newest first. At a low reject rate, some are older than all of `get_tubers`."""
        return list(self._rejects)[::-1]

    def find_tuber(self, tuber_id: int) -> GradedTuber | None:
        return next((tuber for tuber in self.get_rejects() + self.get_tubers() if tuber.tuber_id == tuber_id), None)

    def get_throughput(self, now_s: float) -> tuple[float, float]:
        """Return tubers per second and grams per second, over the last `THROUGHPUT_WINDOW_S`."""
        window_s = min(max(now_s - self._started_at_s, 1), THROUGHPUT_WINDOW_S)
        samples = [
            (count, weight_g) for at_s, count, weight_g in list(self._throughput_samples) if at_s > now_s - window_s
        ]
        return sum(count for count, _ in samples) / window_s, sum(weight_g for _, weight_g in samples) / window_s
