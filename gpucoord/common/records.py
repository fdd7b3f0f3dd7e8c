"""Frozen dataclasses for the modules that `gpu run` imports.

Importing `dataclasses`, and the code that it generates for each class, would be a fifth of that command's time.
`@record` gives what `@dataclass(frozen=True, slots=True)` gives, and mypy checks it as that. The functions of
`dataclasses` and of msgspec accept records too.
"""

from __future__ import annotations

from operator import attrgetter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import field, replace
    from typing import TypeVar, dataclass_transform

    Class = TypeVar("Class")

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def record(cls: type[Class]) -> type[Class]: ...
else:

    class field:
        def __init__(self, *, default_factory, repr=True):
            self.make, self.is_shown = default_factory, repr

    def replace(original, /, **changes):
        return type(original)(**dict(zip(original.__slots__, original._values(original), strict=True), **changes))

    def record(cls):
        body, names = dict(vars(cls)), tuple(cls.__annotations__)
        del body["__dict__"], body["__weakref__"]
        defaults = {name: body.pop(name) for name in names if name in body}
        values = attrgetter(*names) if names[1:] else staticmethod(lambda self: (getattr(self, names[0]),))
        body |= {"__slots__": names, "_defaults": defaults, "_values": values}
        return type(cls.__name__, (_Record,), body | {"__dataclass_fields__": _FieldsWhenAsked()})

    class _Record:
        __slots__ = ()

        def __init__(self, *first, **given):
            for name in self.__slots__[: len(first)]:
                if name in given:
                    raise TypeError(f"{type(self).__name__} got {name} twice")
            values = {**self._defaults, **dict(zip(self.__slots__[: len(first)], first, strict=True)), **given}
            if wrong := values.keys() ^ self.__slots__:
                raise TypeError(f"{type(self).__name__} lacks, or does not have: {', '.join(sorted(wrong))}")
            for name, value in values.items():
                object.__setattr__(self, name, value.make() if type(value) is field else value)
            self.__post_init__()

        def __post_init__(self):
            pass

        def __setattr__(self, name, value):
            raise AttributeError(f"{type(self).__name__} is frozen: use `replace`")

        def __eq__(self, other):
            return type(other) is type(self) and self._values(self) == self._values(other)

        def __hash__(self):
            return hash(self._values(self))

        def __reduce__(self):
            return type(self), self._values(self)

        def __repr__(self):
            shown = (name for name in self.__slots__ if getattr(self._defaults.get(name), "is_shown", True))
            return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    class _FieldsWhenAsked:
        """Describes a record's fields as `dataclasses` does, when a library first looks for that description."""

        def __get__(self, instance, cls):
            import dataclasses

            defaults = {
                name: dataclasses.field(default_factory=value.make) if type(value) is field else value
                for name, value in cls._defaults.items()
            }
            twin = dataclasses.dataclass(type(cls.__name__, (), {"__annotations__": cls.__annotations__, **defaults}))
            cls.__dataclass_fields__ = twin.__dataclass_fields__
            return cls.__dataclass_fields__


__all__ = ["field", "record", "replace"]
