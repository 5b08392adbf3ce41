"""Generated text, saved as a user's files would be."""

import csv
import itertools

from cas_lstm_plugins.corpora import verb_final


def write_own_files(folder, sizes, table, rows):
    """NAME.de, NAME.en and NAME.txt for each of `sizes`, and a CSV of so many labelled rows."""
    pairs = verb_final.sentence_pairs()
    for name, size in sizes.items():
        german, english = zip(*itertools.islice(pairs, size), strict=True)
        for ending, lines in (("de", german), ("en", english), ("txt", english)):
            (folder / f"{name}.{ending}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    with (folder / table).open("w", encoding="utf-8", newline="") as file:
        labelled = ((text, "long" if text.count(" ") > 10 else "short") for _, text in itertools.islice(pairs, rows))
        csv.writer(file).writerows([("text", "label"), *labelled])
