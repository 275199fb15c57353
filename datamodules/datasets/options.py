"""Classes of options: how they are declared, copied and compared."""

import operator
import os
from dataclasses import Field, dataclass
from numbers import Number
from typing import Any, Self, TypeVar, dataclass_transform

from omegaconf import OmegaConf

T = TypeVar("T")

LONGEST_LIST = 10_000  # a longer one is data, and like any other object is known by its identity
_DECLARED: dict[type, dict[str, Field]] = {}


@dataclass_transform(eq_default=False)
def with_options(cls: type[T]) -> type[T]:
    """Gives the class a dataclass's `__init__`, without leaving it a dataclass.

    DataModules inherit from these classes. Lightning copies any dataclass that it finds in a
    collection, so `fabric.load` would restore the position of a copy.
    """
    parents = [parent for parent in cls.__mro__ if parent in _DECLARED]
    for parent in parents:
        parent.__dataclass_fields__ = _DECLARED[parent]  # type: ignore[attr-defined]
    dataclass(cls, eq=False, repr=False)
    for each in (cls, *parents):
        _DECLARED[each] = vars(each)["__dataclass_fields__"]
        del each.__dataclass_fields__  # type: ignore[attr-defined]
    return cls


class HasOptions:
    """The root of all classes that are declared `with_options`."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_option = name in _DECLARED.get(self._options_class(), ())
        super().__setattr__(name, _without_omegaconf(value) if is_option else value)

    def option_value(self, name: str) -> Any:
        return getattr(self, name)

    def option_values(self) -> dict[str, Any]:
        return {name: self.option_value(name) for name in _DECLARED[self._options_class()]}

    def snapshot(self, **changes: object) -> Self:
        """A checked copy of the options alone, which no later change to these can reach."""
        return self._options_class()(**_copied(self.option_values()) | changes)

    def changed_options(self, earlier: "HasOptions") -> set[str]:
        then = earlier.option_values()
        return {n for n, value in self.option_values().items() if not _same(value, then.get(n))}

    def _options_class(self) -> type:
        return next(each for each in type(self).__mro__ if each in _DECLARED)


def is_container(value: object) -> bool:
    return type(value) in (list, tuple, dict) and len(value) <= LONGEST_LIST  # type: ignore[arg-type]


def _without_omegaconf(value: Any) -> Any:
    """A list or dict that holds none of OmegaConf's containers stays the very same object."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    if not is_container(value):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    plain = list(map(_without_omegaconf, items))
    if all(map(operator.is_, items, plain)):
        return value
    return dict(zip(value, plain, strict=True)) if isinstance(value, dict) else type(value)(plain)


def _copied(value: Any) -> Any:
    if isinstance(value, HasOptions):
        return value.snapshot()
    if not is_container(value):
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, HasOptions) and isinstance(other, HasOptions):
        return isinstance(one, type(other)) and not one.changed_options(other)
    if is_container(one) and is_container(other):
        if isinstance(one, dict) and isinstance(other, dict):
            one, other = list(one.items()), list(other.items())
        return len(one) == len(other) and all(map(_same, one, other))
    scalars = str | Number | os.PathLike
    return one is other or (
        isinstance(one, scalars) and isinstance(other, scalars) and one == other
    )
