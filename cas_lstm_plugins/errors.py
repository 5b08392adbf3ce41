"""The error for everything that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or settings. The message names the cause and the remedy, and is shown without a traceback."""


def unknown_choice(kind: str, given: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(given, names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" Choose from: {', '.join(names)}." if len(names) <= 12 else ""
    return UserError(f"Unknown {kind} '{given}'.{hint}{listing}")


def check_count(option: str, value: int, most: int, least: int = 1) -> None:
    """Refuse a count past its stated limit, before any time or memory goes on it."""
    if not least <= value <= most:
        raise UserError(f"{option} is {value:,}, and must be from {least} up to the limit of {most:,}.")
