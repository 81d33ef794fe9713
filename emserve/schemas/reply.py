"""What every reply shares."""

from pydantic import BaseModel, ConfigDict


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)
