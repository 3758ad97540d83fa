"""Settings that an operator writes in TOML."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.nesting import parse_toml


class SettingsFile(BaseModel):
    """The base class of settings that are loaded from a TOML file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the TOML file `path`, and resolve relative paths against its directory.

        Raises:
            InvalidInputError: The file is not TOML, or does not match the schema.
        """
        try:
            settings = cls.model_validate(
                parse_toml(path.read_text(encoding="utf-8-sig"), str(path))
            )
        except ValidationError as error:
            raise InvalidInputError.from_validation_error(str(path), error) from None
        except ValueError as error:
            raise InvalidInputError(f"{path} is not TOML: {error}.") from None
        resolved_paths = {
            key: path.parent / value for key, value in settings if isinstance(value, Path)
        }
        return settings.model_copy(update=resolved_paths)
