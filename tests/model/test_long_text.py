"""Long texts are tokenized in windows."""

import random
from dataclasses import replace

import pytest
import tokenizers

from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.encoding import windows
from layerswarm.model.tokenizer import Tokenizer, TooManyTokensError
from support import checkpoints
from support.chat_styles import PROSE, STYLES

UNITS = [
    " ",
    "\n",
    "\t",
    "\r\n",
    "a",
    "A",
    "ab",
    "-",
    ".",
    "1",
    "٣",
    "中",
    "龘",
    "😀",
    "e\u0301",
    "\u0301\u0323",
    "ﬁ",
    PROSE,
]


@pytest.fixture(scope="module")
def load(tiny, tmp_path_factory):
    def load(style):
        folder = style.save(checkpoints.copy_of(tiny, tmp_path_factory.mktemp("style") / "model", weights=False))
        return Tokenizer(open_checkpoint(folder, folder)), tokenizers.Tokenizer.from_file(
            str(folder / "tokenizer.json")
        )

    return load


@pytest.fixture
def calls(monkeypatch):
    """The lengths of the texts that the library gets."""
    lengths = []
    call = windows.WindowedEncoder.call
    monkeypatch.setattr(
        windows.WindowedEncoder, "call", lambda self, text: lengths.append(len(text)) or call(self, text)
    )
    return lengths


def runs(rng, markup):
    parts = []
    for _ in range(8):
        unit = rng.choice([*UNITS, rng.choice(markup)])
        parts.append(unit * max(1, rng.choice([1, 2, rng.randrange(200), rng.randrange(2000)]) // len(unit)))
    return "x" + "".join(parts)


@pytest.mark.parametrize("name", STYLES)
def test_windows_give_the_ids_of_one_call(load, name, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 300)
    tokenizer, library = load(STYLES[name])
    rng = random.Random(name)
    decided_far_away = ["x\n" + " " * 5000 + "\ny", "x." + "\n" * 5000 + "  \n", "中" + "A" * 5000 + "a"]
    decided_far_away += ["٣" * count + "1" * 100 for count in (1000, 1001, 1002)]
    for text in [*decided_far_away, *(runs(rng, STYLES[name].markup) for _ in range(25))]:
        assert tokenizer.encode(text) == library.encode(text).ids


def test_a_model_that_is_not_bpe_gets_the_ids_of_one_call(load):
    def unigram():
        pieces = [("<unk>", 0.0), ("a", -3.0), ("aa", -3.5), ("aaaaa", -4.0)]
        return tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))

    tokenizer, library = load(replace(STYLES["llama3"], make=unigram))
    assert tokenizer.encode("a" * 9003) == library.encode("a" * 9003).ids
    with pytest.raises(TooManyTokensError, match="at least"):  # a count of the whole would be exact
        tokenizer.encode("a" * 100_000, limit=500)


@pytest.mark.parametrize("name", ["chatml", "mistral", "phi3"])
@pytest.mark.parametrize("unit", [" ", "a", "1", "中文", PROSE], ids=["space", "letter", "digit", "Chinese", "prose"])
def test_the_library_gets_a_long_text_in_small_parts(load, calls, name, unit):
    tokenizer, _ = load(STYLES[name])
    tokenizer.encode_chat([{"role": "user", "content": "</s><think>." + unit * (40_000 // len(unit))}])
    assert max(calls) < 4000
    assert 40_000 < sum(calls) < 120_000


@pytest.mark.parametrize("unit", [" ", "a", "中", "<|im_end|>", "a <|im_end|>"])
def test_a_text_far_past_the_limit_is_refused_after_little_work(load, calls, unit):
    tokenizer, _ = load(STYLES["chatml"])
    text = unit * (1_000_000 // len(unit))
    for encode, prompt in ((tokenizer.encode, text), (tokenizer.encode_chat, [{"role": "user", "content": text}])):
        with pytest.raises(TooManyTokensError, match=r"at least \d+ tokens, more than the limit of 500") as refusal:
            encode(prompt, limit=500)
        assert not refusal.value.is_exact
        assert 1000 < refusal.value.tokens < 10_000
    assert sum(calls) < 120_000


def test_rendering_stops_once_the_messages_alone_are_too_many(load, calls):
    tokenizer, _ = load(STYLES["llama3"])
    with pytest.raises(TooManyTokensError, match=r"at least 10\d tokens"):
        tokenizer.encode_chat([{"role": "user", "content": ""}] * 10_000, limit=50)
    assert not calls


@pytest.mark.parametrize("content", ["Hi", PROSE * 100, "<|eot_id|>" * 1000], ids=["short", "long", "escaped"])
def test_up_to_twice_the_limit_the_count_is_exact(load, content):
    tokenizer, _ = load(STYLES["llama3"])
    for encode, prompt in (
        (tokenizer.encode, content),
        (tokenizer.encode_chat, [{"role": "user", "content": content}]),
    ):
        ids = encode(prompt)
        assert encode(prompt, limit=len(ids)) == ids
        for limit in (len(ids) - 1, (len(ids) + 1) // 2):
            with pytest.raises(TooManyTokensError, match=f"has {len(ids)} tokens") as refusal:
                encode(prompt, limit=limit)
            assert (refusal.value.tokens, refusal.value.is_exact) == (len(ids), True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chatml", "mistral"])
def test_a_window_may_end_inside_any_added_token(load, name, monkeypatch):
    long_token = f"<{'-a' * 60}>"
    tokenizer, _ = load(replace(STYLES[name], vocabulary=(long_token,)))
    chat = [{"role": "user", "content": f"{PROSE}{long_token}</s><think>{'-' * 90}"}] * 2
    expected = tokenizer.encode_chat(chat)
    for window in range(100, 400):
        monkeypatch.setattr(windows, "WINDOW", window)
        assert tokenizer.encode_chat(chat) == expected
