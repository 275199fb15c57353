"""Lets DataModules inherit typed, keyword-only options instead of passing them through."""

from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def with_options(cls: type[T]) -> type[T]:
    """Gives the class a dataclass's `__init__`, without leaving it a dataclass.

    Lightning copies any dataclass that it finds in a collection, so `fabric.load` would restore
    the position of a copy.
    """
    parents: list[Any] = [each for each in cls.__mro__[1:] if "_option_fields" in vars(each)]
    for parent in parents:
        parent.__dataclass_fields__ = parent._option_fields
    parents.append(dataclass(cls, eq=False, repr=False))
    for each in parents:
        each._option_fields = each.__dataclass_fields__
        del each.__dataclass_fields__
    return cls
