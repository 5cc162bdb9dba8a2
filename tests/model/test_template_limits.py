"""A chat template may come from a friend, so it renders under limits on time and memory."""

from unittest.mock import Mock

import pytest

from layerswarm.common.errors import LocalError
from layerswarm.gateway.formats.probe import ChatFormat, probe
from layerswarm.model.encoding import allowance
from layerswarm.model.encoding.markup import Markup
from layerswarm.model.sources.folder import Folder
from layerswarm.model.template import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]
BIG = "{% set big = 'x' * 100000 %}"
NESTED = "{% set n = namespace(v=(1,), w=(1,)) %}{% for _ in range(60) %}"
NESTED += "{% set n.v = (n.v, n.v) %}{% set n.w = (n.w, n.w) %}{% endfor %}"
ONE_HASH = "{% set keys = range(0, 8000 * (2**61 - 1), 2**61 - 1) %}"
TWO_LOOPS = "{% for _ in range(99999) %}{% for _ in range(99999) %}"

TOO_LARGE = [
    "{{ 'x' * 10**10 }}",
    "{{ 10**10 * [0] }}",
    "{{ 'x'.ljust(10**10) }}",
    "{{ 'x' | center(10**10) }}",
    "{{ [0] | batch(10**10, 0) | list }}",
    "{{ '%9999999999s' % 'x' }}",
    "{{ '%(a)9999999999s' | format(a='x') }}",
    "{{ '{:9999999999}'.format('x') }}",
    "{{ [[0]] | tojson(indent=10**10) }}",
    "{{ ('\t' * 9999).expandtabs(10**6) }}",
    BIG + "{{ big.replace('x', big) }}",
    BIG + "{{ big | replace(old='', new=big) }}",
    BIG + "{{ big.join(big) }}",
    BIG + "{{ big | join(big) }}",
    BIG + "{{ ('{0}' * 99999).format(big) }}",
    BIG + "{{ ('\n' * 99999) | indent(big, blank=true) }}",
    BIG + "{{ ([big] * 99999) | map('upper') | join }}",
    BIG + "{% for _ in range(99999) %}{{ big }}{% endfor %}",
    BIG + "{% macro m() %}{% for _ in range(999) %}{{ big }}{% endfor %}{% endmacro %}{% set _ = m() %}",
    "{% set n = namespace(v='x') %}{% for _ in range(60) %}{% set n.v = n.v ~ n.v %}{% endfor %}",
    "{% set n = namespace(v=[0]) %}{% for _ in range(60) %}{% set n.v = n.v + n.v %}{% endfor %}",
    NESTED + "{{ n }}",
    NESTED + "{{ n.v == n.w }}",
    NESTED + "{{ n.v is eq n.w }}",
    NESTED + "{% set _ = {n.v: 0} %}",
    NESTED + "{{ {}[n.v] }}",
    NESTED + "{{ raise_exception(n.v) }}",
    # Each of these is one operation, whose cost grows much faster than its input.
    BIG + "{{ big | wordwrap(1) }}",
    BIG + "{{ big | striptags }}",
    BIG + "{{ big | sort | length }}",
    BIG + "{{ big.encode('punycode') }}",
    ONE_HASH + "{{ {}.fromkeys(keys) | length }}",
    ONE_HASH + "{{ keys | unique | list | length }}",
    ONE_HASH + "{{ (keys - {}.keys()) | length }}",
    ONE_HASH + "{{ ({}.keys() - []).union(keys) | length }}",
    ONE_HASH + "{{ dict(keys | batch(2)) | length }}",
]
TOO_SLOW = [
    TWO_LOOPS + "{% endfor %}{% endfor %}",
    "{% for _ in range(99999) %}{% for _ in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
]


def template_of(text, folder):
    (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    return ChatTemplate(Folder(folder, folder))


@pytest.mark.parametrize("text", TOO_LARGE, ids=range(len(TOO_LARGE)))
def test_a_value_that_is_too_large_is_never_made(text, tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "MAX_SIZE", 500_000)
    with pytest.raises(LocalError, match=r"The chat template of .* refused: it makes a value of over"):
        template_of(text, tmp_path).render(HELLO)


@pytest.mark.parametrize("text", TOO_SLOW, ids=range(len(TOO_SLOW)))
def test_a_template_that_runs_on_is_stopped(text, tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "MAX_SECONDS", 0.02)
    with pytest.raises(LocalError, match="it has run for"):
        template_of(text, tmp_path).render(HELLO)


@pytest.mark.parametrize("body", ["", "x" * 10_000], ids=["silent", "writing"])
def test_finding_the_chat_format_ends_at_the_first_render_that_meets_a_limit(body, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(allowance, "MAX_SECONDS", 0.02)
    template = template_of(TWO_LOOPS + body + "{% endfor %}{% endfor %}", tmp_path)
    render = Mock(wraps=template.render)
    monkeypatch.setattr(template, "render", render)
    assert probe(template, {}, with_tools=True) == ChatFormat()
    assert render.call_count == 1
    assert "which is the limit" in caplog.text


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{{ 9 ** (9 ** 9) }}", "makes a number of over"),
        ("{% set n = namespace(v=3) %}{% for _ in range(60) %}{% set n.v = n.v * n.v %}{% endfor %}", "makes a number"),
        ("{{ '%*s' % (10**10, 'x') }}", "width of a format"),
        ("x" * 500_001, "has over 500,000 characters"),
    ],
    ids=range(4),
)
def test_other_excesses_are_named(text, reason, tmp_path):
    with pytest.raises(LocalError, match=reason):
        template_of(text, tmp_path).render(HELLO)


def test_many_values_cannot_add_up_to_much_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "MAX_GROWTH_BYTES", 10_000_000)
    hoard = "{% set n = namespace(v=[]) %}{% for i in range(4000) %}{% set n.v = [n.v, big ~ i] %}{% endfor %}"
    with pytest.raises(LocalError, match="MB of memory"):
        template_of(BIG + hoard, tmp_path).render(HELLO)


def test_searches_inside_searches_do_not_make_compiling_endless(tmp_path, monkeypatch):
    monkeypatch.setattr("layerswarm.model.encoding.markup._MAX_NODES", 1000)
    template = template_of("{{ 'a'" + ".replace('a', 'b')" * 40 + " }}", tmp_path)
    with pytest.raises(LocalError, match="nests too many searches"):
        list(template.render_pieces(HELLO, markup=Markup([], template.parse(), ())))


def test_a_long_conversation_raises_the_limits(tmp_path):
    text = "{% set n = namespace(v='') %}{% for m in messages %}{% set n.v = n.v ~ m | tojson %}{% endfor %}{{ n.v }}"
    messages = [{"role": "user", "content": "x" * 100_000}] * 50
    assert template_of(text, tmp_path).render(messages).count("x") == 5_000_000 > allowance.MAX_SIZE
