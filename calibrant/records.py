"""The base of all that is stored as JSON or handed to users."""

from pathlib import Path
from typing import Annotated, NewType

from pydantic import BaseModel, ConfigDict, Field

Ref = NewType("Ref", str)
"""An artifact's path below the store's `objects` folder."""
Destination = Annotated[Annotated[str, Field(pattern=r"^\w+://")] | Path, Field(union_mode="left_to_right")]
"""A path, or as text an address in a bucket."""


class Record(BaseModel):
    """Frozen. A field's alias is its name in the store's format."""

    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="strings", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )
