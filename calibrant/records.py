"""The base of all that is stored as JSON or handed to users."""

from typing import NewType

from pydantic import BaseModel, ConfigDict

Ref = NewType("Ref", str)
"""An artifact's path below the store's `objects` folder."""


class Record(BaseModel):
    """Frozen. A field's alias is its name in the store's format."""

    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="strings", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )
