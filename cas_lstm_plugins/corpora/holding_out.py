"""Taking validation and test sets from the training text."""

from collections.abc import Container, Iterable, Mapping
from typing import TypeVar

from cas_lstm_plugins.errors import UserError

_Row = TypeVar("_Row")
Sizes = Mapping[str, float | None]  # by split: a number of rows, or a share


def counts(sizes: Sizes, total: int, given: Container[str]) -> dict[str, int]:
    """How many of `total` rows each split takes. `given` are the splits that have files of their own."""
    found = {}
    for name, size in sizes.items():
        if size is None:
            continue
        if name in given:
            raise UserError(f"Give either --{name} or --{name}-size, not both.")
        if not 0 < size < total or (size > 1 and size % 1):
            raise UserError(
                f"--{name}-size is {size:g}. Give a share such as 0.1, or fewer rows than the {total:,} there are."
            )
        found[name] = int(size) if size >= 1 else max(1, round(size * total))
    return found


def with_tails(
    splits: Mapping[str, Iterable[_Row]], valid: float | None, test: float | None
) -> dict[str, Iterable[_Row]]:
    """The last rows of "train" become the test set, and those before them validation, so running text stays whole."""
    found = dict(splits)
    if valid is None and test is None:
        return found
    found["train"] = rows = list(splits["train"])
    for name, count in counts({"test": test, "valid": valid}, len(rows), splits).items():
        found[name], rows[-count:] = rows[-count:], []
    if not rows:
        raise UserError("--valid-size and --test-size leave nothing to train on. Lower them.")
    return found
