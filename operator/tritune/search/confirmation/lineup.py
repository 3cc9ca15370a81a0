"""Which contender is next in line, given those that the confirming readings have struck out."""

from collections.abc import Sequence

from tritune.search import space
from tritune.search.confirmation import limits
from tritune.search.confirmation.limits import Standing
from tritune.search.confirmation.readings import ConfirmedReadings
from tritune.search.confirmation.stalls import Stalls
from tritune.search.contenders import Contender, favourite, lowered, successors
from tritune.search.problem import Point

MAX_CONTENDERS = 6
"""For each of the baseline and its rival."""
BELOW_A_BACKLOG = 0.87


class Lineup:
    def __init__(self, readings: ConfirmedReadings, stalls: Stalls) -> None:
        self.problem, self.evidence, self.readings, self._stalls = readings.problem, readings.evidence, readings, stalls

    def first(self, contenders: list[Contender]) -> tuple[Contender | None, list[Point]]:
        """The first contender that no confirm has struck out, and the points that broke a constraint before it."""
        misses: list[Point] = []
        tried: set[Point] = set()
        while contenders and len(tried) < MAX_CONTENDERS:
            contender = favourite(self.problem, contenders)
            point = contender.point
            if misses and not contender.rank.keeps_constraints:
                break
            if lower := self._clear_of_stalls(contender, contenders):
                known = {c.point for c in contenders} | tried
                contenders = [c for c in contenders if c.point != point] + [lower] * (lower.point not in known)
                continue
            if point in tried or self.evidence.has_failed(point):
                slower = (
                    [lowered(self.problem, contender, BELOW_A_BACKLOG, ())] if self.problem.has_several_rates else []
                )
                left = (c for c in (*contenders, *slower) if c.point not in (point, *tried))
                contenders = [c for c in left if not self.evidence.has_failed(c.point)]
            elif self._stalls.broke(point) or limits.standing(self.readings, point) is Standing.BREAKS:
                worst = [limits.at_worst(self.readings, point)]
                contenders = successors(self.problem, contenders, contender, worst, len(misses))
                misses.append(point)
            else:
                return contender, misses
            tried.add(point)
        return None, misses

    def _clear_of_stalls(self, contender: Contender, others: Sequence[Contender]) -> Contender | None:
        """A lower load to take its place, if a soak could only show again what others have."""
        share = self._stalls.needed_drop(contender.point)
        if share is None or self.readings.soaks(contender.point):
            return None
        lower = lowered(self.problem, contender, share, others)
        return None if lower.point == contender.point else lower

    def second_opinions(self, others: Sequence[Contender]) -> list[Point]:
        """The search may have read its best hopes while the machine was busy: its first config, and its largest."""
        best = {c.point.candidate: c.point for c in sorted(others, key=lambda c: c.rank)}
        working = [seen.point.candidate for seen in self.evidence.history if seen.point.candidate in best]
        working = [candidate for candidate in working if not self.evidence.has_failed(best[candidate])]
        if not working or self.problem.has_engine:
            return []
        largest = max(working, key=lambda each: sum(s.batch_limit * space.instances(self.problem, s) for s in each))
        return [best[each] for each in (working[0], largest) if not self._stalls.needed_drop(best[each])]
