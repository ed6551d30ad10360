"""The base class and validators common to all configuration schemas."""

from pydantic import BaseModel, BeforeValidator, ConfigDict

CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
