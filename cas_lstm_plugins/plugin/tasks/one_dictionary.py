"""Tasks whose data folder has one `dict.txt`."""

from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask


class OneDictionaryTask(FairseqTask):
    """Source and target share that dictionary."""

    def __init__(self, cfg: Any, **kwargs: Any) -> None:
        super().__init__(cfg, **kwargs)
        self.dictionary = Dictionary.load(str(Path(cfg.data, "dict.txt")))

    @property
    def source_dictionary(self) -> Any:
        return self.dictionary

    @property
    def target_dictionary(self) -> Any:
        return self.dictionary
