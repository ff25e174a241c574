"""Frozen dataclasses that cost next to nothing to define.

`@dataclass(frozen=True)` compiles up to six methods for each class. For the two dozen classes that
every run loads, that is a tenth of a tiny run's time. These classes share their methods instead.
"""

from __future__ import annotations

from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from typing import Any, ClassVar, dataclass_transform


def _default(item: Field[Any]) -> Any:
    """Instances are frozen, so they can share what a factory makes."""
    return item.default if item.default_factory is MISSING else item.default_factory()


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Frozen:
    """A subclass is a dataclass. With `eq=False`, it and its subclasses compare by identity."""

    _defaults: ClassVar[dict[str, Any]]  # of every field, in order; MISSING where there is none

    def __init_subclass__(cls, eq: bool = True, kw_only: bool = False) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` takes long to make one up
        made: Any = dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)
        cls._defaults = {item.name: _default(item) for item in fields(made)}
        if not eq:
            made.__eq__, made.__hash__ = object.__eq__, object.__hash__

    def __init__(self, *ordered: Any, **named: Any) -> None:
        values = vars(self)
        values.update(self._defaults)
        values.update(zip(self._defaults, ordered, strict=False), **named)
        if len(values) > len(self._defaults) or any(v is MISSING for v in values.values()):
            wrong = [k for k, v in values.items() if v is MISSING or k not in self._defaults]
            raise TypeError(f"{type(self).__name__}: missing or unknown arguments {wrong}")
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and Frozen._field_values(other) == self._field_values()

    def __hash__(self) -> int:
        return hash(self._field_values())

    def __repr__(self) -> str:
        pairs = map("{}={!r}".format, self._defaults, self._field_values())
        return f"{type(self).__name__}({', '.join(pairs)})"

    def _field_values(self: Any) -> tuple[Any, ...]:
        return tuple(map(vars(self).__getitem__, self._defaults))
