"""`filters`, in the form that pyarrow and pandas take. Nothing in them is ever run as code."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datamodules.errors import DataError, gist, require

_COMPARISONS = ("=", "==", "!=", "<", "<=", ">", ">=")
_OPERATORS = (*_COMPARISONS, "in", "not in")


class Condition(NamedTuple):
    column: str
    operator: str
    values: list[Any]  # one, except for "in" and "not in"

    def __str__(self) -> str:
        shown = self.values[0] if self.operator in _COMPARISONS else self.values[:5]
        return str([self.column, self.operator, shown])

    def holds(self, cells: pa.Array) -> np.ndarray:
        """It never holds for a null."""
        values = pa.array(self.values, None if self.values else cells.type)
        if pa.types.is_floating(values.type) or pa.types.is_floating(cells.type):
            cells, values = (each.cast(pa.float64(), safe=False) for each in (cells, values))
        value = values[0] if self.operator in _COMPARISONS else values
        condition = pq.filters_to_expression([("cell", self.operator, value)])
        rows = pa.table({"cell": cells, "row": np.arange(len(cells))})
        holds = np.zeros(len(cells), bool)
        holds[rows.filter(condition & pc.field("cell").is_valid())["row"].to_numpy()] = True
        return holds


Filters = list[list[Condition]]  # a record passes if all conditions of any one list hold


def parse_filters(given: Any) -> Filters:
    if given is None or (_is_list(given) and not len(given)):
        return []
    wanted = 'a list such as [["aesthetic", ">", 5], ["width", ">=", 512]]'
    is_sound = _is_list(given) and all(_is_list(each) and len(each) for each in given)
    require(is_sound, "filters", given, wanted)
    alternatives = given if _is_list(given[0][0]) else [given]
    return [list(map(_condition, conditions)) for conditions in alternatives]


def passing(filters: Filters, records_that_meet: Callable[[Condition], np.ndarray]) -> np.ndarray:
    def holds(condition: Condition) -> np.ndarray:
        try:
            return records_that_meet(condition)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(f"The filter {condition} cannot be applied: {gist(error)}.") from error

    return reduce(np.logical_or, (reduce(np.logical_and, map(holds, own)) for own in filters))


def kind_of(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "bool"
    return "text" if isinstance(value, str) else "float" if isinstance(value, Real) else ""


def _condition(given: Any) -> Condition:
    is_triple = _is_list(given) and len(given) == 3 and isinstance(given[0], str)
    require(is_triple, "Each filter", given, "[column, operator, value]")
    column, operator, value = given
    require(operator in _OPERATORS, "A filter's operator", operator, f"one of {_OPERATORS}")
    is_several = _is_list(value) or isinstance(value, set | frozenset)
    values = list(value) if is_several else [value]
    if isinstance(value, set | frozenset):  # the cache knows a filter by its repr()
        values.sort(key=repr)
    kinds = set(map(kind_of, values))
    require(
        is_several != (operator in _COMPARISONS) and len(kinds) <= 1 and "" not in kinds,
        f'The value for "{column}" {operator}',
        value,
        "a number, a boolean or text" if operator in _COMPARISONS else "a list of one type",
    )
    return Condition(column, operator, values)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
