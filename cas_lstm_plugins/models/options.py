"""Model options: fairseq flags with their choices and checks."""

from dataclasses import dataclass, field, fields
from typing import Any, Optional, TypeVar

from fairseq.dataclass import FairseqDataclass

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError, unknown_choice

_Config = TypeVar("_Config", bound="ModelConfig")


def option(default: Any, text: str, *choices: object, least: int = 1) -> Any:
    listing = f" ({'|'.join(map(str, choices))})" if choices else ""
    return field(default=default, metadata={"help": text + listing, "choices": choices, "least": least})


# fairseq reads `Optional[...]` but not `... | None`, and cannot switch off a flag that an architecture switches on.
@dataclass
class ModelConfig(FairseqDataclass):
    @classmethod
    def checked(cls: type[_Config], source: Any) -> _Config:
        """The options in a namespace or stored config. Any that it lacks take their defaults."""
        config = cls.from_namespace(source)
        for entry in fields(cls):
            value, flag = getattr(config, entry.name), flag_name(entry.name)
            choices = entry.metadata.get("choices")
            if choices and value not in choices:
                raise unknown_choice(flag, str(value), map(str, choices))
            if entry.type in (int, Optional[int]) and value is not None and value < entry.metadata["least"]:  # noqa: UP045
                raise UserError(f"{flag} is {value}; it must be at least {entry.metadata['least']}.")
            if "dropout" in entry.name and value is not None and not 0 <= value < 1:
                raise UserError(f"{flag} is {value}; it must be at least 0 and below 1.")
        config.check()
        return config

    def check(self) -> None:
        """Raise `UserError` for options that do not go together."""
