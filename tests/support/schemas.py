"""Schemas as applications write them, and some that none should."""

import enum
import ipaddress
import pathlib
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
from pydantic import Field

Word = Annotated[str, Field(pattern="^[a-z]{3,6}$")]


class Closed(pydantic.BaseModel, extra="forbid"):
    pass


class Cat(Closed):
    kind: Literal["cat"] = "cat"
    is_tame: bool = True


class Dog(Closed):
    kind: Literal["dog"] = "dog"
    is_tame: bool = True


class Pack(Closed):
    kind: Literal["pack"] = "pack"
    members: list["Pet"] = Field([], max_length=1)


Pet = Annotated[Cat | Dog | Pack, Field(discriminator="kind")]


class Colour(enum.Enum):
    red = "red"
    green = "green"


def holding(annotation):
    return pydantic.create_model("Holder", __base__=Closed, value=(annotation, ...))


# Each is enforced so closely that a random model's answers are all valid.
MODELS = {
    "union with default tags": holding(Pet),
    "set": holding(Annotated[set[Word], Field(min_length=2, max_length=3)]),
    "int64": holding(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]),
    "large minimum": holding(Annotated[int, Field(ge=2**62)]),
    "keys from an enum": holding(dict[Colour, bool]),
    "keys of a length": holding(Annotated[dict[Annotated[str, Field(max_length=2)], bool], Field(max_length=2)]),
    "keys that are UUIDs": holding(Annotated[dict[pydantic.UUID4, bool], Field(min_length=1, max_length=2)]),
    "unknown format": holding(Annotated[pydantic.SecretStr, Field(max_length=4)]),
    "UUID of one version": holding(pydantic.UUID4),
}
OTHER_MODELS = [holding(each) for each in (Decimal, pathlib.Path, ipaddress.IPv4Network, bytes, pydantic.AnyUrl)]

TWO_EQUAL_ITEMS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


def with_field(name, schema, **more):
    return {"type": "object", "properties": {name: schema}, "required": [name], "additionalProperties": False, **more}


def chain(length):
    """Objects of which each has a property that refers to the next."""
    objects = {f"o{n}": {"type": "object", "properties": {"p": {"$ref": f"#/$defs/o{n + 1}"}}} for n in range(length)}
    return {"$defs": objects | {f"o{length}": {"type": "null"}}, "$ref": "#/$defs/o0"}


# llguidance compares every two of these patterns, which takes minutes and gigabytes.
ENDLESS = {"patternProperties": {f"^name{n}$": {} for n in range(30_000)}}
# It overflows its stack on this one.
CRASHING = "start: A0\n" + "".join(f'A{n}: A{n + 1} | "b"\n' for n in range(35_000)) + 'A35000: "a"'
