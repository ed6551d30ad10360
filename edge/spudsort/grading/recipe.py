"""Grade a tuber's evidence with a recipe. Grading is a pure function, so it also applies to stored tubers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from spudsort.grading.evidence import Evidence
from spudsort.labels import DAMAGED, MALFORMATIONS, NORMAL, OVERSIZE, UNDERSIZE, UNINSPECTED, WASTE, get_defect_grade

PILE_OVERLAP_FRACTION = 0.2
# The networks misclassify an overlapping neighbour as a protrusion, and its edge as a crack.
DEFECTS_IGNORED_IN_PILES = (*MALFORMATIONS, DAMAGED)
DEFAULT_SENSITIVITY = 50
MAX_SENSITIVITY = 99


@dataclass(frozen=True, slots=True)
class Verdict:
    grade: str
    score: float  # the probability of the defect that rejects the tuber; otherwise the probability of no defect
    reject: bool
    reasons: tuple[str, ...] = ()  # the primary reason first
    bank: str | None = None


@dataclass(frozen=True, slots=True)
class Rule:
    """The reject condition and the bank for one defect."""

    sensitivity: float = DEFAULT_SENSITIVITY  # rejects when the probability exceeds `1 - sensitivity / 100`
    tolerated_fraction: float = 0  # the largest fraction of the skin that the defect may cover; 0 sets no area limit
    serious_only: bool = False
    bank: str = WASTE

    def should_reject(self, defect: str, evidence: Evidence) -> bool:
        """With `tolerated_fraction` set, only the measured area decides, unless `evidence` has no inspection."""
        if self.tolerated_fraction and evidence.inspection_count:
            return self.sensitivity > 0 and evidence.area_fractions.get(defect, 0) > self.tolerated_fraction
        is_probable = 100 * evidence.probabilities[defect] > 100 - self.sensitivity
        return is_probable and (not self.serious_only or defect in evidence.serious_defects)


@dataclass(frozen=True, slots=True)
class SizeLimits:
    sizes: Mapping[str, float] = field(default_factory=dict)  # each limit by the name of its `Evidence` field
    bank: str = WASTE


@dataclass(frozen=True, slots=True)
class Recipe:
    """`default_rule` applies to each defect that is not in `rules`. With no `uninspected_bank`, such tubers pass."""

    name: str
    rules: Mapping[str, Rule] = field(default_factory=dict)
    default_rule: Rule = Rule()
    undersize: SizeLimits = field(default_factory=SizeLimits)
    oversize: SizeLimits = field(default_factory=SizeLimits)
    uninspected_bank: str | None = None

    def get_sensitivity(self, defect: str) -> float:
        return self.rules.get(defect, self.default_rule).sensitivity

    def copy_with_sensitivity(self, defect: str, sensitivity: float) -> "Recipe":
        rule = replace(self.rules.get(defect, self.default_rule), sensitivity=sensitivity)
        return replace(self, rules={**self.rules, defect: rule})

    def grade_evidence(self, evidence: Evidence) -> Verdict:
        """If the reasons select different banks, waste has priority, then the most probable defect, then size."""
        probabilities = evidence.probabilities
        is_piled = evidence.overlap_fraction > PILE_OVERLAP_FRACTION
        healthy_probability = 1 - max(probabilities.values(), default=1)
        banks_by_reason = {
            defect: rule.bank
            for defect in sorted(probabilities, key=probabilities.__getitem__, reverse=True)
            if (rule := self.rules.get(defect, self.default_rule)).should_reject(defect, evidence)
            and not (is_piled and defect in DEFECTS_IGNORED_IN_PILES)
        }
        if is_piled or not probabilities:
            if not banks_by_reason:
                bank = self.uninspected_bank
                return Verdict(
                    grade=UNINSPECTED,
                    score=healthy_probability,
                    reject=bank is not None,
                    reasons=(UNINSPECTED,) if bank else (),
                    bank=bank,
                )
        elif evidence.length_mm:
            if any(getattr(evidence, size_key) < minimum for size_key, minimum in self.undersize.sizes.items()):
                banks_by_reason[UNDERSIZE] = self.undersize.bank
            if any(getattr(evidence, size_key) > maximum for size_key, maximum in self.oversize.sizes.items()):
                banks_by_reason[OVERSIZE] = self.oversize.bank
        if not banks_by_reason:
            return Verdict(NORMAL, healthy_probability, reject=False)
        reasons = tuple(sorted(banks_by_reason, key=lambda reason: banks_by_reason[reason] != WASTE))
        return Verdict(
            grade=get_defect_grade(reasons[0]),
            score=probabilities.get(reasons[0], healthy_probability),
            reject=True,
            reasons=reasons,
            bank=banks_by_reason[reasons[0]],
        )
