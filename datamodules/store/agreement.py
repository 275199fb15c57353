"""What stores must have in common, for their records to share batches."""

from collections.abc import Callable, Sequence

from datamodules.errors import DataError
from datamodules.store.reader import Store

Traits = dict[str, object]


def check_agreement(stores: Sequence[Store]) -> None:
    """By store.json alone."""
    _compare(stores, _declared)


def check_contents(stores: Sequence[Store]) -> bool:
    """By a look into their shards."""
    _compare(stores, _stored)
    return True


def _compare(stores: Sequence[Store], traits_of: Callable[[Store], Traits]) -> None:
    known: dict[str, tuple[object, Store]] = {}
    for store in stores:
        for name, value in traits_of(store).items():
            expected, first = known.setdefault(name, (value, store))
            if value != expected:
                raise DataError(
                    f"{first.root} and {store.root} differ in their {name}, so they cannot be read "
                    "as one. Pack them alike, or give each to a source of a MixedDataModule."
                )


def _declared(store: Store) -> Traits:
    info, preprocessing = store.info, store.info.preprocessing
    return {
        "encoders": {n: (own["digest"], own.get("scale")) for n, own in info.encoders.items()},
        "buckets": (preprocessing["buckets"], info.reference_buckets),
        "type (--dtype)": preprocessing["dtype"],
        "flipped copies": bool(preprocessing["hflip"]),
        "images of a record": info.roles,
        "latent scale and shift": info.latent_scaling,
        "length of text": info.text_length,
        "extra columns": info.column_fields,
        "caption weights": info.has_weights,
    } | ({} if info.classes is None else {"class folders": info.classes})


def _stored(store: Store) -> Traits:
    empty = store.info.empty_prompt
    traits: Traits = {"tokenizer or empty context": empty is not None and store.text_key(empty)}
    for split in store.info.splits.values():
        for record in next(store.pieces(split["index"], ["shards", "rows"]))[:1].to_pylist():
            arrays = store.item(record["shards"][0], record["rows"][0])
            traits["arrays and their types"] = {
                name: (array.dtype.kind, None if store.buckets else array.shape)
                for name, array in arrays.items()
            }
    return traits
