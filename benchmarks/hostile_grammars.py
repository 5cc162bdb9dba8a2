"""Seeded schemas and grammars: ordinary ones, malformed ones, and ones that grow without bound along some axis."""

import random
from collections.abc import Callable

_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_NUMBERS = [0, 1, 2, 7, -1, 0.1, 1e-12, 1000, 2**31, 2**53 + 1, -(2**63), 2**64, 1e308]
_FORMATS = ["date", "date-time", "email", "uri", "uuid", "ipv6", "hostname", "regex", "path", "uuid4"]


def _size(rng: random.Random, largest: int) -> int:
    return round(largest ** rng.random())


def _regex(rng: random.Random, depth: int = 3) -> str:
    if not depth:
        return rng.choice(["a", "b", ".", "[a-z]", r"\w", r"\d", r"\p{L}", "[^x]", "[ab]", r"\b"])
    inner = _regex(rng, depth - 1)
    count = _size(rng, 100_000)
    forms = [f"({inner})*", f"({inner})+", f"({inner}){{{count}}}", f"({inner}){{0,{count}}}", f"(?!{inner})."]
    forms += [f"({inner}|{_regex(rng, depth - 1)})", inner + _regex(rng, depth - 1), f".*{inner}.{{{count % 60}}}"]
    return rng.choice(forms)


def _schema(rng: random.Random, depth: int) -> object:
    def inner() -> object:
        return _schema(rng, depth - 1)

    def several() -> list[object]:
        return [inner() for _ in range(rng.randint(1, 3))]

    if not depth:
        return rng.choice([True, {"type": rng.choice(_TYPES)}, {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b"])}])
    makers: dict[str, Callable[[], object]] = {
        "type": lambda: rng.choice([*_TYPES, rng.sample(_TYPES, 2)]),
        "properties": lambda: dict(zip("abc", several(), strict=False)),
        "patternProperties": lambda: {_regex(rng, 2): each for each in several()},
        "required": lambda: rng.sample("abc", rng.randint(0, 3)),
        "pattern": lambda: _regex(rng),
        "format": lambda: rng.choice(_FORMATS),
        "enum": lambda: rng.sample([*_NUMBERS, *_TYPES, None, [], {}], 4),
        "uniqueItems": lambda: True,
        "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/$defs/b"]),
    }
    makers |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several)
    makers |= dict.fromkeys(("items", "additionalProperties", "propertyNames", "not", "if", "then", "contains"), inner)
    makers |= dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "multipleOf"), lambda: rng.choice(_NUMBERS))
    for counted in ("Length", "Items", "Properties"):
        makers |= dict.fromkeys((f"min{counted}", f"max{counted}"), lambda: _size(rng, 10 ** rng.choice([1, 1, 19])))
    schema = {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(1, 4))}
    if rng.random() < 0.02:
        schema[rng.choice(list(makers))] = rng.choice([None, "x", -1, [], {}, [[1]], {"a": 1}, True])
    return schema


def _linked(count: int, link: Callable[[dict], dict]) -> dict:
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$defs": definitions | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def _nested(count: int, link: Callable[[dict], dict]) -> dict:
    schema: dict = {"type": "null"}
    for _ in range(count):
        schema = link(schema)
    return schema


def _growing_schema(rng: random.Random) -> dict:
    count = _size(rng, 30_000)
    single_links = [
        lambda inner: inner,
        lambda inner: {"type": "object", "properties": {"p": inner}, "required": ["p"]},
        lambda inner: {"type": "array", "items": inner, "minItems": 1},
        lambda inner: {"anyOf": [inner, {"type": "string"}]},
        lambda inner: {"not": inner},
    ]
    double_links = [lambda inner, key=key: {key: [inner, inner]} for key in ("allOf", "anyOf", "oneOf")]
    makers = [
        lambda: _linked(count, rng.choice(single_links)),
        lambda: _linked(_size(rng, 300), rng.choice(double_links)),
        lambda: _nested(_size(rng, 300), rng.choice(single_links)),
        lambda: {"type": "object", "properties": {f"p{n}": _schema(rng, 0) for n in range(count)}},
        lambda: {"type": "object", "patternProperties": {f"^p{n}$": {} for n in range(count)}},
        lambda: {"enum": [f"value {n}" for n in range(10 * count)]},
        lambda: {"oneOf": [{"type": "object", "properties": {"k": {"const": n}}} for n in range(count)]},
        lambda: {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(count)]},
        lambda: {"allOf": [{"type": "string", "pattern": _regex(rng, 2)} for _ in range(count % 200 + 1)]},
        lambda: {"type": "string", "pattern": "(" * count + "a" + ")*" * count},
        lambda: {"type": "string", "pattern": "^(?=(.*.*)*!)", "maxLength": 40},
        lambda: {"const": "x" * 200 * count},
    ]
    return rng.choice(makers)()


def schema(rng: random.Random) -> dict:
    if rng.random() < 0.3:
        return _growing_schema(rng)
    return {"$defs": {name: _schema(rng, 2) for name in "ab"}, **_schema(rng, rng.randint(1, 4))}


def _expression(rng: random.Random, depth: int) -> str:
    if not depth:
        return rng.choice(['"a"', '" "', '""', "start", "x", "y", "/[a-z ]/", f"/{_regex(rng, 2)}/"])
    one = _expression(rng, depth - 1)
    other = _expression(rng, depth - 1)
    return rng.choice([f"{one} {other}", f"({one} | {other})", f"({one})*", f"({one}){{0,{_size(rng, 10**6)}}}"])


def grammar(rng: random.Random) -> str:
    if rng.random() < 0.6:
        return "\n".join(f"{name}: {_expression(rng, rng.randint(0, 4))}" for name in ("start", "x", "y"))
    name = rng.choice(["rule", "TERMINAL"])
    body = rng.choice(["NEXT NEXT", 'NEXT | "b"', '"c" NEXT | "b"', "NEXT? NEXT?", "(NEXT)*", "NEXT | NEXT /./"])
    count = _size(rng, 40_000)
    rules = [f"{name}{n}: " + body.replace("NEXT", f"{name}{n + 1}") for n in range(count)]
    return "\n".join([f"start: {name}0", *rules, f"{name}{count}: /[a-z ]/"])
