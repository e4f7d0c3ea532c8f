"""The types of compiled code. `str` of a descriptor is the name of the Numba type that `codegen` maps it to."""

from dataclasses import dataclass

type TypeDescriptor = ScalarDescriptor | VectorDescriptor | PointerDescriptor | StructDescriptor


@dataclass(frozen=True)
class ScalarDescriptor:
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class VectorDescriptor:
    scalar_type: ScalarDescriptor

    def __str__(self) -> str:
        return f"longwise.Lanes[{self.scalar_type}]"


@dataclass(frozen=True)
class PointerDescriptor:
    element: TypeDescriptor

    def __str__(self) -> str:
        return f"longwise.Pointer[{self.element}]"


@dataclass(frozen=True, eq=False)
class StructDescriptor:
    name: str
    fields: dict[str, TypeDescriptor]

    def __str__(self) -> str:
        return f"longwise.{self.name}"


INT64, FLOAT64 = ScalarDescriptor("int64"), ScalarDescriptor("float64")
FLOAT64_VECTOR, FLOAT32_VECTOR = VectorDescriptor(FLOAT64), VectorDescriptor(ScalarDescriptor("float32"))
