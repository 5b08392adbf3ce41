"""The Stanford Sentiment Treebank's trees, in which every phrase has a label from 0 to 4."""

import re

from cas_lstm_plugins.errors import UserError

_START = re.compile(r"\s*\([0-4] (\([0-4] .*|[^ ()]+\)\s*)")
_TOKEN = re.compile(r"\([0-4] |[()]|[^ \t()]+")  # a no-break space stays inside its word
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", "\\/": "/", "\\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


def is_tree(line: str) -> bool:
    return bool(_START.fullmatch(line))


def unescaped(text: str) -> str:
    """Without the treebank's stand-ins for brackets and slashes, which new text would not have."""
    return _ESCAPE.sub(lambda found: _ESCAPES[found[0]], text)


def phrases(line: str, place: str) -> list[tuple[str, str]]:
    """Each node's text and label, the whole sentence last."""
    words: list[str] = []
    opened: list[tuple[int, str]] = []
    found: list[tuple[str, str]] = []
    for token in _TOKEN.findall(line):
        if len(token) == 3 and token[0] == "(" and (opened or not found):
            opened.append((len(words), token[1]))
        elif not opened or token[0] == "(" or (token == ")" and opened[-1][0] == len(words)):
            break
        elif token == ")":
            start, label = opened.pop()
            found.append((" ".join(words[start:]), label))
        else:
            words.append(unescaped(token))
    else:
        if found and not opened:
            return found
    raise UserError(f"{place}: not a tree such as (3 (2 It) (4 shines)). Put one whole tree on each line.")
