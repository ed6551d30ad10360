"""Track each reject from the planning of its shots to their outcome.

A tuber counts as ejected only if all of its shots fire. The planner selects the fewest valves that remove it, so one
missing shot may leave it on the belt. The first shot that does not fire decides the tuber's fate.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import GradedTuber
from spudsort.valves.shot import Shot


class ShotLedger:
    def __init__(self) -> None:
        self.late_count = 0  # tubers that were late when planned, or had a shot dropped afterwards
        self._pending_tubers: dict[int, GradedTuber] = {}
        self._pending_shot_counts: dict[int, int] = {}

    def register_tubers(self, tubers: Iterable[GradedTuber], shots: Iterable[Shot], *, sent: bool) -> list[GradedTuber]:
        """Return `tubers` as they must be recorded. `sent` is whether `shots` reached an armed scheduler."""
        if not sent:
            return [replace(tuber, fate=Fate.UNFIRED) if tuber.verdict.reject else tuber for tuber in tubers]
        registered_tubers = list(tubers)
        shot_counts = Counter(shot.tuber_id for shot in shots)
        for tuber in registered_tubers:
            self.late_count += tuber.fate is Fate.LATE
            if tuber.fate is Fate.EJECTED:
                self._pending_tubers[tuber.tuber_id] = tuber
                self._pending_shot_counts[tuber.tuber_id] = shot_counts[tuber.tuber_id]
        return registered_tubers

    def resolve_shots(
        self, *, fired: Iterable[int] = (), dropped: Iterable[int] = (), discarded: Iterable[int] = ()
    ) -> list[GradedTuber]:
        """Apply shot outcomes, and return each tuber that was not ejected after all, once, with its new fate.

        `fired`, `dropped` and `discarded` each hold one tuber ID per shot.
        """
        for tuber_id in fired:
            if tuber_id in self._pending_tubers:
                self._pending_shot_counts[tuber_id] -= 1
                if self._pending_shot_counts[tuber_id] == 0:
                    self._pop_tuber(tuber_id)
        missed_tubers = [
            replace(self._pop_tuber(tuber_id), fate=fate)
            for tuber_ids, fate in ((dropped, Fate.LATE), (discarded, Fate.UNFIRED))
            for tuber_id in tuber_ids
            if tuber_id in self._pending_tubers
        ]
        self.late_count += sum(tuber.fate is Fate.LATE for tuber in missed_tubers)
        return missed_tubers

    def discard_pending_shots(self) -> list[GradedTuber]:
        """Resolve every pending tuber as not ejected, because the scheduler has stopped."""
        return self.resolve_shots(discarded=list(self._pending_tubers))

    def _pop_tuber(self, tuber_id: int) -> GradedTuber:
        del self._pending_shot_counts[tuber_id]
        return self._pending_tubers.pop(tuber_id)
