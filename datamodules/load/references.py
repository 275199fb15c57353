"""In a batch, references are lists. Everywhere else each is an image with a key of its own."""

from collections.abc import Iterable, Mapping, MutableMapping
from itertools import count, takewhile
from typing import Any

from datamodules.sources.fields import LATENTS, PIXELS, REFERENCE, reference_name

LISTS = {PIXELS.name: "references", LATENTS.name: "reference_latents"}  # by array


def gather_references(batch: MutableMapping[str, Any], arrays: Iterable[str]) -> None:
    """Moves these arrays of all references into their lists. The first keeps its own key too."""
    for array in arrays:
        keys = (f"{array}_{reference_name(number)}" for number in count())
        batch[LISTS[array]] = found = [
            batch.pop(key) for key in takewhile(batch.__contains__, keys)
        ]
        if found:
            batch[f"{array}_{REFERENCE}"] = found[0]


def with_reference_keys(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the batch, with a key for each array of each reference."""
    lists = ((array, batch.get(name, ())) for array, name in LISTS.items())
    keys = {
        f"{array}_{reference_name(n)}": own for array, found in lists for n, own in enumerate(found)
    }
    return {**batch, **keys}
