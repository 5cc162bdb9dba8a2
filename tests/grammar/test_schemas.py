"""Which schemas are taken, what is enforced of them, and what is said of the rest."""

import json
import random

import numpy as np
import pytest

from layerswarm.client.decoding.grammar import GrammarError, Grammars
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from support import schemas
from support.schemas import with_field

END = 1
TEXT = {"type": "string"}


@pytest.fixture(scope="module")
def grammars(tiny, home):
    checkpoint = open_checkpoint(tiny, home)
    made = Grammars(checkpoint, Tokenizer(checkpoint))
    yield made
    made.close()


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")).tolist()


def write_at_random(grammars, schema, seed):
    rng = random.Random(seed)
    matcher = grammars.matcher(schema, None)
    tokens = []
    while (token := rng.choice(allowed(matcher))) != END:
        assert matcher.take(token) is None
        tokens.append(token)
    return grammars.tokens.decode_str(tokens), matcher.violation


def verdict_on(grammars, schema, value):
    """Return "masked" if the model could never write the value, and otherwise what is said of it at its end."""
    matcher = grammars.matcher(schema, None)
    for token in [*grammars.tokens.tokenize_str(json.dumps(value)), END]:
        if token not in allowed(matcher):
            return "masked"
        if token != END:
            matcher.take(token)
    return matcher.violation


@pytest.mark.parametrize("name", schemas.MODELS)
def test_random_answers_under_a_pydantic_schema_are_valid_for_pydantic(grammars, name):
    model = schemas.MODELS[name]
    answers = [write_at_random(grammars, model.model_json_schema(), seed) for seed in range(12)]
    for text, violation in answers:
        assert violation is None
        model.model_validate_json(text)
    assert len(set(answers)) > 1


@pytest.mark.parametrize("model", schemas.OTHER_MODELS, ids=lambda model: str(model.model_fields["value"].annotation))
def test_other_pydantic_types_are_taken(grammars, model):
    assert allowed(grammars.matcher(model.model_json_schema(), None)) == grammars.tokens.tokenize_str("{")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "said"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "non-unique"),
        ({"oneOf": [{"minimum": 2}, {"maximum": 4}]}, 5, 3, "more than one"),
        ({"type": "string", "pattern": "^(?!no)[a-z]+$"}, "yes", "nope", "does not match"),
        ({"type": "string", "format": "json-pointer"}, "/a", "a", "json-pointer"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2025-02-29", "date"),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, 10**30, 10**39, "greater than"),
        ({"oneOf": [TEXT | {"pattern": r"^a[\w-.]"}, TEXT | {"pattern": r"^.[b-c]"}]}, "a-", "ab", "more than one"),
        ({"properties": {"a": TEXT, "b": TEXT}, "minProperties": 1}, {"a": ""}, {}, "less than 1"),
        ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, "less than 2"),
        ({"type": "integer", "not": {"const": 7}}, 77, 7, "not allowed"),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2], "None of"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "required"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7, "multiple"),
        ({"patternProperties": {"a": TEXT, "b": TEXT}, "additionalProperties": False}, {"ab": ""}, {"c": 1}, "'c'"),
        ({"properties": {"a": TEXT}, "propertyNames": {"maxLength": 1}}, {"a": "", "b": 1}, {"bb": 1}, "longer"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(9 * 10**18), 2**63, "masked"),
        ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, {"ab": 1}, {"A": 1}, "masked"),
        ({"properties": {"a": TEXT}, "unevaluatedProperties": False}, {"a": ""}, {"b": 1}, "masked"),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 2**63 - 1}, "ab", "A", "masked"),
    ],
)
def test_what_cannot_be_enforced_is_checked_at_the_end(grammars, schema, valid, invalid, said):
    whole = with_field("x", schema)
    assert verdict_on(grammars, whole, {"x": valid}) is None
    verdict = verdict_on(grammars, whole, {"x": invalid})
    assert said in verdict
    assert said == "masked" or verdict.startswith("The answer does not fit the schema: in the field x, ")


@pytest.mark.parametrize(
    "loose",
    [
        {"type": "string", "pattern": r"^[\w-.]+$"},
        {"type": "array", "items": [TEXT]},
        {"type": "integer", "minimum": 1, "exclusiveMinimum": True},
    ],
)
def test_a_schema_in_an_older_or_looser_style_is_still_checked(grammars, loose):
    schema = with_field("x", {"uniqueItems": True}, **{"$schema": "https://example.org/own-draft"})
    schema["properties"]["y"] = loose
    assert verdict_on(grammars, schema, {"x": [1, 2]}) is None
    assert "non-unique" in verdict_on(grammars, schema, {"x": [1, 1]})


@pytest.mark.parametrize("pattern", ["^[[:alnum:]_-]+$", r"^[\w-.]+$", r"^\p{L}+$", "^a/?b.$"])
def test_the_check_reads_a_pattern_as_the_mask_does(grammars, pattern):
    schema = {"patternProperties": {pattern: {"type": "array", "uniqueItems": True, "items": {"pattern": pattern}}}}
    assert verdict_on(grammars, schema, {"abc": ["abc"]}) is None
    assert "non-unique" in verdict_on(grammars, schema, {"abc": ["abc", "abc"]})


@pytest.mark.parametrize(
    ("grammar", "is_whole"),
    [
        ('start: "1" <[1]>', True),
        ('start: "1" <[1]> "2"', False),
        ('start: x\nx[capture="v"]: %json {"const": 1} | %json {"const": 2}', True),
    ],
)
def test_an_end_token_ends_an_answer_only_where_the_grammar_is_complete(grammars, grammar, is_whole):
    matcher = grammars.matcher(None, grammar)
    matcher.take(*grammars.tokens.tokenize_str("1"))
    assert (END in allowed(matcher), matcher.violation is None) == (True, is_whole)


def test_keywords_beside_a_recursive_reference_are_checked_at_the_end(grammars):
    schema = {"type": "object", "properties": {"next": {"$ref": "#", "maxProperties": 0}}}
    assert verdict_on(grammars, schema, {"next": {}}) is None
    assert "in the field next" in verdict_on(grammars, schema, {"next": {"next": {}}})


def test_a_reference_into_a_union_still_finds_its_variant(grammars):
    schema = with_field("a", {"oneOf": [{"type": "null"}, {"type": "integer"}, {"type": "integer", "minimum": 9}]})
    schema["properties"]["b"] = {"$ref": "#/properties/a/oneOf/0"}
    assert [verdict_on(grammars, schema, {"a": 1, "b": b}) for b in (None, 1)] == [None, "masked"]


def test_a_number_that_no_float_holds_is_a_number(grammars):
    matcher = grammars.matcher({"type": "number"}, None)
    for token in grammars.tokens.tokenize_str("-1e" + "9" * 30):
        matcher.take(token)
    assert (END in allowed(matcher), matcher.violation) == (True, None)


def test_a_callers_own_leniency_lets_no_invalid_answer_pass(grammars):
    schema = schemas.TWO_EQUAL_ITEMS | {"x-guidance": {"lenient": True}}
    assert "non-unique" in write_at_random(grammars, schema, 0)[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"type": "str"}, "str is no type"),
        ({"type": "string", "pattern": "(a"}, "the pattern (a cannot be read: unclosed group"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "no value fits it: minimum (5) is greater than maximum (1)"),
        ({"type": "string", "pattern": "^a$", "minLength": 3}, "no value fits it: its pattern, format and lengths"),
        ({"enum": []}, "no value fits it"),
        ({"$ref": "#/$defs/Lost"}, "its $ref points to #/$defs/Lost, which does not exist"),
        ({"$ref": "file:///schema.json"}, "it refers to file:///schema.json, and other documents are never fetched"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(grammars, fault, cause):
    pet = with_field("name", fault)
    pet["properties"] = {"harmless": {"enum": []}, **pet["properties"]}
    pets = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Pet"}}
    with pytest.raises(GrammarError) as raised:
        grammars.matcher(with_field("pets", pets, **{"$defs": {"Pet": pet}}), None)
    assert str(raised.value).startswith(f"The schema cannot be enforced: in the field pets[].name, {cause}")


@pytest.mark.parametrize(
    ("schema", "grammar", "message"),
    [
        ({"$ref": "#"}, None, "The schema cannot be enforced: no text fits it"),
        (None, "start: a\na: a", "The grammar cannot be enforced: no text fits it"),
        (None, 'a: "a"\nstart: /(a/', "at line 2, column 8, the pattern (a cannot be read: unclosed group."),
        (None, 'start: %json {"oneOf": [{}, {}]}', "the variants of its oneOf overlap; use anyOf."),
        (None, "start: \ud800", "not valid Unicode"),
        (None, "#" * (2**20 + 1), "1,048,577 characters, and the limit is 1,048,576"),
        (schemas.chain(1000), None, "deeper than the limit of 512 levels"),
        ({"const": json.loads("[" * 200 + "]" * 200)}, None, "deeper than the limit of 127 levels"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_other_refusals_are_in_plain_words(grammars, schema, grammar, message):
    with pytest.raises(GrammarError) as raised:
        grammars.matcher(schema, grammar)
    assert message in str(raised.value)


def test_a_schema_within_the_limits_is_taken(grammars):
    assert verdict_on(grammars, schemas.chain(500), {"p": {"p": {}}}) is None


def test_a_dead_end_in_mid_answer_is_in_plain_words(grammars):
    matcher = grammars.matcher(None, 'start: "a" rest\nrest: rest "b"')
    problem = matcher.take(*grammars.tokens.tokenize_str("a"))
    assert problem.startswith("The answer cannot go on under the grammar: no text that begins as the answer does")
