"""Images with text, or pairs of them, in any layout."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.batch import ROLES, SINGLE
from datamodules.errors import DataError
from datamodules.sources.headers import Picture
from datamodules.sources.part import MISSING, Part


class ImageSource:
    """Parts, end to end. A record's images are numbered by `slot`, in the order of `roles`."""

    def __init__(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        for part in parts:
            if _contents(part) != _contents(first):
                raise DataError(
                    f"{first.name} and {part.name} cannot share batches: only one of them has "
                    "class labels or reference images. Train on them separately."
                )
        images, self.has_labels = _contents(first)
        self.roles = (SINGLE,) if images == 1 else ROLES[1 : images + 1]
        self.parts, self.limits = parts, first.limits
        self.classes = sorted({name for part in parts for name in part.facts.classes})
        self.name = first.name + (f" and {len(parts) - 1} more" if parts[1:] else "")
        self.layout = ", ".join(dict.fromkeys(part.facts.layout for part in parts))
        self.digest = hashlib.sha256("".join(p.digest for p in parts).encode()).hexdigest()
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_sizes"}

    @property
    def left_out(self) -> Counter[str]:
        files = Counter(ranking for part in self.parts for ranking in part.facts.rankings)
        own = {
            "whose image is absent": int(np.count_nonzero(~self.usable())),
            "rankings in part, as pairs do not span files": sum(n > 1 for n in files.values()),
        }
        return sum((part.facts.left_out for part in self.parts), Counter(own))

    def picture(self, index: int, slot: int) -> Picture:
        part, row = self._locate(index)
        return part.fetch(part.ref(row, slot))

    def captions(self, index: int) -> list[str]:
        part, row = self._locate(index)
        return part.table["captions"][row].as_py()

    def label(self, index: int) -> int:
        part, row = self._locate(index)
        own = part.table["label"][row].as_py()
        return bisect_left(self.classes, part.facts.classes[own]) if self.has_labels else -1

    def label_like(self, other: "ImageSource") -> None:
        """Takes over another split's labels, which this one's own may have gaps against."""
        if other.has_labels and (unknown := set(self.classes) - set(other.classes)):
            raise DataError(
                f'{self.name} has the class "{min(unknown)}", which {other.name} lacks, so their '
                "labels would not agree. Add a folder for it there, even an empty one."
            )
        self.classes = other.classes or self.classes

    def stated_size(self, index: int) -> tuple[int, int]:
        """(height, width) by the manifest, or zeros."""
        part, row = self._locate(index)
        return part.table["height"][row].as_py(), part.table["width"][row].as_py()

    def describe(self, index: int, slot: int = 0) -> str:
        part, row = self._locate(index)
        file = part.file_name(part.ref(row, slot))
        if not part.facts.unit:
            return file
        return f"{part.name}, {part.facts.unit} {part.table['number'][row]}: {file}"

    def usable(self) -> np.ndarray:
        partial = np.repeat([part.facts.partial for part in self.parts], np.diff(self._starts))
        return ~(partial & (self._sizes[:, 0] == MISSING)) if partial.any() else ~partial

    def files(self) -> list[pa.ChunkedArray]:
        slots = range(len(self.roles))
        return [_joined([part.file_names(slot) for part in self.parts]) for slot in slots]

    def groups(self) -> np.ndarray:
        """Pairs are grouped by prompt, single images by file."""
        if self.roles == (SINGLE,):
            return number_values(self.files()[0])
        return number_values(_joined([pc.list_element(p.table["captions"], 0) for p in self.parts]))

    def sizes(self) -> np.ndarray:
        return np.maximum(self._sizes, 0)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes() for part in self.parts])

    def _locate(self, index: int) -> tuple[Part, int]:
        at = bisect_right(self._starts, index) - 1
        return self.parts[at], int(index) - self._starts[at]


def number_values(values: pa.ChunkedArray) -> np.ndarray:
    """Equal values get equal numbers, counted in order of first appearance."""
    encoded = values.cast(pa.large_string()).dictionary_encode()
    return np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])


def _joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])


def _contents(part: Part) -> tuple[int, bool]:
    """(images in a record, whether records have labels)."""
    images = sum(name.startswith("path") for name in part.table.column_names)
    return images, bool(part.facts.classes)
