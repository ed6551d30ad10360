"""The requests that the web server and the control socket accept. Field names and aliases are their JSON keys."""

import unicodedata
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from spudsort.daemon.operator_settings import Sensitivity
from spudsort.errors import InputError


def _validate_single_line(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in text):
        raise ValueError("use one line, with no control characters")
    return unicodedata.normalize("NFC", text)


TextLine = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=80), AfterValidator(_validate_single_line)
]
NonEmptyTextLine = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80), AfterValidator(_validate_single_line)
]
TuberCount = Annotated[int, Field(ge=0, le=10_000_000)]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class PauseRequest(RequestModel):
    paused: bool = True


class StartLotRequest(RequestModel):
    name: NonEmptyTextLine
    grower: TextLine = ""
    variety: TextLine = ""


class EndLotRequest(RequestModel):
    key: str


class RecipeRequest(RequestModel):
    name: Annotated[str, Field(min_length=1, max_length=255)]


class SensitivityRequest(RequestModel):
    recipe: str
    defect: str
    value: Sensitivity


class ValveRequest(RequestModel):
    pin: int
    dead: bool


class OutletCount(RequestModel):
    good: TuberCount
    bad: TuberCount


class ManualCountsRequest(RequestModel):
    lot: int
    outlets: dict[str, OutletCount]


class ModelRequest(RequestModel):
    name: NonEmptyTextLine


class VarietyRequest(RequestModel):
    variety: TextLine


class VarietyProfileRequest(VarietyRequest):
    model: NonEmptyTextLine | None = None
    recipe: NonEmptyTextLine | None = None


class RollbackRequest(RequestModel):
    variety: NonEmptyTextLine | None = None


class SelectClassRequest(RequestModel):
    name: NonEmptyTextLine | None


class ClearClassRequest(RequestModel):
    name: NonEmptyTextLine


class TrainingRequest(RequestModel):
    loss_pct: float | None = None


class CorrectionRequest(RequestModel):
    run_id: str = Field(alias="run")
    tuber_id: int = Field(alias="number")
    defect: str


RequestT = TypeVar("RequestT", bound=RequestModel)


class InvalidRequestError(InputError):
    """A request does not match its model, as opposed to being rejected by its handler."""


def format_validation_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    return f"{' '.join(map(str, first_error['loc'])) or 'The request'}: {first_error['msg']}."


def parse_request(request_model: type[RequestT], request_json: bytes) -> RequestT:
    """Validate `request_json` against `request_model`. Raises `InvalidRequestError`."""
    try:
        return request_model.model_validate_json(request_json)
    except ValidationError as error:
        raise InvalidRequestError(format_validation_error(error)) from error
