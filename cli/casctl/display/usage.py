"""Typer's commands, with a tidier --help, and with no option silently dropped for being given twice."""

from collections import Counter
from collections.abc import Container
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from cas_lstm_plugins.errors import UserError


def _bare_flags(parameters: list[Any]) -> list[Any]:
    """No `<bool>` after a flag that takes no value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_flags(super().get_params(ctx))


class Command(TyperCommand):
    repeatable: Container[str | None] = ()  # options of which the command itself collects every value

    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep only the last value of an option that is not a list."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            is_single = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if times > 1 and is_single and option.name not in self.repeatable:
                raise UserError(f"{option.opts[0]} is given {times} times, and only one can be used. Give it once.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """An argument's metavar is written as it should stand."""
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]
