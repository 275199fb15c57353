"""The captions of a table."""

from dataclasses import dataclass

from datamodules.load.readers.base import Reader, TextRequest, Texts
from datamodules.sources.fields import Text
from datamodules.sources.table import TableSource
from t2i_tokenizers.prompts import PromptTokenizer


@dataclass(frozen=True)
class PromptReader(Reader):
    source: TableSource
    tokenizer: PromptTokenizer | None = None

    def texts(self, request: TextRequest) -> Texts:
        wanted = zip(request.indices.tolist(), request.numbers.tolist(), strict=True)
        return Texts([self.source.captions(index)[number] for index, number in wanted], {})

    def empty_text(self) -> Text:
        return Text("")

    def conventions(self) -> dict[str, object]:
        return {"tokenizer": self.tokenizer.tokenizer.get_vocab()} if self.tokenizer else {}
