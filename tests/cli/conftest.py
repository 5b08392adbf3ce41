import io
import sys
from types import SimpleNamespace

import pytest

from casctl import app


@pytest.fixture
def casctl(monkeypatch, capsys):
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # or main() would set them for good
        monkeypatch.setenv(cache, "1024")

    def call(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "argv", ["casctl", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as stopped:
            app.main()
        captured = capsys.readouterr()
        assert stopped.value.code == status, captured.err
        return SimpleNamespace(out=captured.out, err=captured.err)

    return call
