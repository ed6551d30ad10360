"""Convert between `Evidence` and the JSON of `tubers.evidence`, without loss, so that any recipe can grade it again."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field

from spudsort.grading.evidence import Evidence
from spudsort.labels import UNINSPECTED, UNNAMED
from spudsort.records.report_queries import read_snapshot

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item())


class _StoredEvidence(BaseModel):
    """The JSON of `tubers.evidence`. Its keys are a stored format, independent of the field names of `Evidence`."""

    observation_count: int = Field(alias="views")
    inspection_count: int = Field(alias="faces")
    overlap_fraction: float = Field(alias="covered")
    length_mm: float
    width_mm: float
    mesh_mm: float
    weight_g: float
    solidity: float
    probabilities: dict[str, float] = Field(alias="chances")
    area_fractions: dict[str, float] = Field(alias="shares")
    serious_defects: tuple[str, ...] = Field(alias="serious")


def encode_evidence(evidence: Evidence) -> str:
    """Return `evidence` as JSON. Nothing is rounded, since a recipe may put a threshold between any two values."""
    return _ENCODER.encode(
        {
            "views": evidence.observation_count,
            "faces": evidence.inspection_count,
            "covered": evidence.overlap_fraction,
            "length_mm": evidence.length_mm,
            "width_mm": evidence.width_mm,
            "mesh_mm": evidence.mesh_mm,
            "weight_g": evidence.weight_g,
            "solidity": evidence.solidity,
            "chances": evidence.probabilities,
            "shares": evidence.area_fractions,
            "serious": evidence.serious_defects,
        }
    )


def decode_evidence(text: str, *, grade: str) -> Evidence:
    """Parse the `evidence` column of a row whose `grade` column is `grade`. Raises `ValueError` if it is corrupt."""
    stored = _StoredEvidence.model_validate(json.loads(text))
    evidence = Evidence(
        observation_count=stored.observation_count,
        inspection_count=stored.inspection_count,
        overlap_fraction=stored.overlap_fraction,
        length_mm=stored.length_mm,
        width_mm=stored.width_mm,
        mesh_mm=stored.mesh_mm,
        weight_g=stored.weight_g,
        solidity=stored.solidity,
        probabilities=stored.probabilities,
        area_fractions=stored.area_fractions,
        serious_defects=stored.serious_defects,
    )
    if not evidence.probabilities and grade != UNINSPECTED:
        # Version 0.1.0 omitted probabilities below 0.00005, and an empty mapping would mean "not inspected".
        return replace(evidence, probabilities={UNNAMED: 0.0})
    return evidence


def read_evidence(database_path: Path, *, lot_id: int | None = None) -> Iterator[tuple[int, Evidence]]:
    """Yield the row ID and the evidence of each stored tuber, oldest first, for one `lot_id` or for all lots."""
    query = "SELECT id, evidence, grade FROM tubers WHERE :lot IS NULL OR lot = :lot ORDER BY id"
    with read_snapshot(database_path) as database:
        for row_id, text, grade in database.execute(query, {"lot": lot_id}):
            yield row_id, decode_evidence(text, grade=grade)
