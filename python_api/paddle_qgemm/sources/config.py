"""A model's config.json, or the section of it that describes one part of the model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..storage.files import read_json


@dataclass(frozen=True)
class Config:
    path: Path
    fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(path, read_json(path) if path.exists() else {})

    def section(self, *keys: str) -> "Config":
        """Return the first of these sections that is there, or an empty one."""
        for key in keys:
            if section := self.fields.get(key):
                if not isinstance(section, dict):
                    raise ValueError(f"{self.path}: {key} must be a JSON object; got {section!r}")
                return Config(self.path, section)
        return Config(self.path)

    def of_text_model(self) -> "Config":
        text = self.section("text_config", "llm_config", "language_config")
        return Config(self.path, self.fields | text.fields)

    def size(self, *keys: str) -> int | None:
        """Return the first of these sizes that is given."""
        for key in keys:
            if (value := self.fields.get(key)) is not None:
                if not isinstance(value, int | float) or value < 1 or value % 1:
                    raise ValueError(
                        f"{self.path}: {key} must be a positive integer; got {value!r}"
                    )
                return int(value)
        return None
