"""The result of `generate`."""

import json

from rich.console import RenderableType
from rich.text import Text

from interp_audit.formatting import escape_nonprintable
from interp_audit.inference.generation import StopReason
from interp_audit.records import ModelInfo, Record


class Generation(Record):
    text: str  # the continuation, without the prompt
    prompt: str
    tokens: int
    stopped: StopReason
    model: ModelInfo
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json"))

    def __str__(self) -> str:
        """Return `text` with control characters escaped, except for newlines and tabs."""
        lines = self.text.replace("\r\n", "\n").split("\n")
        return "\n".join("\t".join(map(escape_nonprintable, line.split("\t"))) for line in lines)

    def __repr__(self) -> str:
        return str(self)

    def __rich__(self) -> RenderableType:
        return Text(str(self))
