"""The immutable pytree base of kernels, targets, states and results."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """A field of a kernel that is part of the compiled program, such as the length of a loop.

    Other numbers are traced. Changing a static one compiles again.
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


def is_plain_function(value: object) -> bool:
    """Whether `value` is a callable that JAX cannot look inside."""
    if not callable(value) or isinstance(value, Struct | jax.sharding.Mesh):  # a mesh decorates
        return False
    return jax.tree_util.all_leaves([value])


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Struct:
    """Subclasses are frozen dataclasses and pytrees.

    Fields are children, except those declared with `static` and those that hold a string or a
    plain function. `__post_init__` runs on what users pass, never on what JAX rebuilds.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr="__repr__" not in vars(cls))
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        declared = {field.name: field.metadata.get("static", False) for field in fields}

        def flatten(self: Struct) -> tuple[list[Any], Any]:
            children, names, fixed = [], [], []
            for name, is_static in declared.items():
                value = self.__dict__[name]
                if is_static or isinstance(value, str) or is_plain_function(value):
                    fixed.append((name, value))
                else:
                    children.append(value)
                    names.append(name)
            return children, (tuple(names), tuple(fixed))

        def flatten_with_keys(self: Struct) -> tuple[list[Any], Any]:
            children, aux = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, aux[0]), children, strict=True)), aux

        def unflatten(aux: Any, children: Iterable[Any]) -> Struct:
            self = object.__new__(cls)
            self.__dict__.update(aux[1])
            self.__dict__.update(zip(aux[0], children, strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Like JAX's own copies, it skips `__post_init__`."""
        fields = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        if unknown := changes.keys() - fields:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        copy = object.__new__(type(self))
        copy.__dict__.update({name: self.__dict__[name] for name in fields}, **changes)
        return copy
