"""Small tokenizers and chat templates in the styles of the model families."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PROSE = (
    "The user asks the assistant for the weather in 2 or 345 cities, and the system calls a tool.\n\n"
    "    def name(arguments):  # <b>Größe</b> in 中文\n        return {'end': [1, 2]}\n"
)
WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED_WORDS = (
    r"[\p{Lu}\p{Lo}]*[\p{Ll}\p{Lo}]+|[\p{Lu}\p{Lo}]+[\p{Ll}\p{Lo}]*|\p{N}{1,3}|\s*[\r\n]+|\s+|[^\s\p{L}\p{N}]+"
)


@cache
def _trained(kind):
    """Its pieces include long runs, and pieces that span what the pre-tokenizers above tell apart."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        alphabet = [chr(code) for code in range(33, 127)]
    runs = [unit * 16 for unit in (" ", "\n", "a", "A", "-", "1", "ab")] + [
        "\n ",
        ".\n",
        "\n  \n",
        "中A",
        "<s>",
        "</s>",
    ]
    texts = [*PROSE.replace(" ", "\0 ").split("\0"), *runs * 20]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def byte_level(pattern=WORDS, normalizer=None, prefix_space=False):
    tokenizer = Tokenizer(models.BPE(*_trained("bytes")))
    tokenizer.normalizer = normalizer
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=pattern is None)
    splits = [] if pattern is None else [pre_tokenizers.Split(Regex(pattern), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(prepend):
    """`<s>` and `</s>` are pieces that its merges can make. "normalizer" prepends as older files do."""
    vocab, merges = _trained("pieces")
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = vocab | {piece: len(vocab) + at for at, piece in enumerate(extra)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if prepend == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    strip = [] if prepend == "never" else [decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


@dataclass(frozen=True)
class Style:
    """A tokenizer without added tokens, the tokens to add, and a template. The first special token is BOS."""

    make: object
    special: str
    template: str
    plain_markup: str = ""  # not flagged as special
    vocabulary: tuple = ()  # added tokens that are no markup
    flags: tuple = ()  # of the markup

    @property
    def markup(self):
        return [*self.special.split(), *self.plain_markup.split()]

    def save(self, folder: Path):
        """Write it over the tokenizer of a checkpoint."""
        tokenizer = self.make()
        flags = {"normalized": False} | dict.fromkeys(self.flags, True)
        tokenizer.add_special_tokens([AddedToken(text, special=True, **flags) for text in self.special.split()])
        tokenizer.add_tokens([AddedToken(text, **flags) for text in self.plain_markup.split()])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in self.vocabulary])
        bos, eos = self.markup[:2]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": bos, "eos_token": eos, "chat_template": self.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder


CHATML = r"""
{%- if tools %}
<|im_start|>system
Functions, called between <tool_call> and </tool_call>:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set last.question = loop.index %}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set said = m.content.split('</think>')[-1] if '</think>' in m.content else m.content %}
    {%- set thought = m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index > last.question %}{{ '<think>' + thought | trim + '</think>' }}{% endif %}
    {{- said.lstrip('\n') }}
    {%- for call in m.tool_calls %}
      {{- '<tool_call>' ~ call.function.name ~ call.function.arguments | tojson ~ '</tool_call>' }}
    {%- endfor %}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>' + m.content + '</tool_response>' }}
  {%- else %}
    {{- '<|im_start|>' + m.role + m.name | default('') + '\n' + m.content.replace('/brief', '') }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}<|im_start|>assistant
"""
LLAMA3 = r"""{{ bos_token }}{{ note }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=2, ensure_ascii=true) }}{% endfor %}
{%- for document in documents or [] %}{{ document.title }}{{ document.text }}{% endfor %}
{%- for m in messages %}
  {{- '<|start_header_id|>%s<|end_header_id|>\n\n' % ('ipython' if m.role == 'tool' else m.role) }}
  {{- m.content | trim }}
  {%- for call in m.tool_calls %}<|python_tag|>{{ call.function | tojson }}{% endfor %}<|eot_id|>
{%- endfor %}<|start_header_id|>assistant<|end_header_id|>
"""
MISTRAL = r"""{{ bos_token }}
{%- if tools %}[AVAILABLE_TOOLS] {{ tools | string }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {{- ' ' + m.content | trim }}
    {%- for call in m.tool_calls %}[TOOL_CALLS] {{ call.id }}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
  {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}[/TOOL_RESULTS]
  {%- else %}[INST] {{ m.content }}[/INST]
  {%- endif %}
{%- endfor %}"""
GEMMA = r"""{{ bos_token }}
{%- for m in messages %}
<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role | lower }}

{{ m.content | trim }}
{%- for part in m.parts %}{{ part.text | trim }}{% endfor %}<end_of_turn>
{% endfor %}<start_of_turn>model
"""
PHI3 = r"""
{%- for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}
{{- '<|{}|>'.format('assistant') }}"""
GPT_OSS = r"""
{%- macro signature(function) %}// {{ function.description }}
type {{ function.name }} = ({% for key, field in function.parameters.properties | items %}{{ key }}{{ field.type }}
{%- endfor %}){% endmacro %}
{%- for tool in tools or [] %}<|start|>developer<|message|>{{ signature(tool.function) }}<|end|>{% endfor %}
{%- for m in messages %}
  {%- if '<|channel|>final' in m.content %}{{ raise_exception('Write no <|channel|> yourself') }}{% endif %}
  {%- set opening %}<|start|>{{ m.role }}{% endset %}
  {%- for call in m.tool_calls %}
    {{- opening }} to={{ call.function.name }}<|channel|>call<|message|>{{ call.function.arguments | tojson }}<|call|>
  {%- endfor %}
  {{- [opening, m.content] | join('<|message|>') }}<|end|>
{%- endfor %}<|start|>assistant"""

_CHATML_SPECIAL = "<|endoftext|> <|im_end|> <|im_start|>"
_CHATML_PLAIN = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_MISTRAL_SPECIAL = "<s> </s> <unk> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
STYLES = {
    "chatml": Style(
        lambda: byte_level(normalizer=normalizers.NFC()), _CHATML_SPECIAL, CHATML, _CHATML_PLAIN, ("<|fim_pad|>",)
    ),
    "chatml, normalized": Style(
        lambda: byte_level(None, normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])),
        _CHATML_SPECIAL,
        CHATML,
        _CHATML_PLAIN,
        flags=("normalized",),
    ),
    "llama3": Style(
        byte_level,
        "<|begin_of_text|> <|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
        LLAMA3,
    ),
    "mistral": Style(lambda: sentencepiece("first"), _MISTRAL_SPECIAL, MISTRAL, "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]"),
    "gemma": Style(
        lambda: sentencepiece("never"),
        "<bos> <eos>",
        GEMMA,
        "<start_of_turn> <end_of_turn>",
        ("\n\n", "   ", "<b>", "</b>", "model", "h1"),
    ),
    "phi3": Style(
        lambda: sentencepiece("normalizer"),
        "<s> <|endoftext|> <|end|> </s>",
        PHI3,
        "<|system|> <|user|> <|assistant|> <|placeholder1|>",
        flags=("rstrip",),
    ),
    "gpt-oss": Style(
        lambda: byte_level(CASED_WORDS),
        "<|startoftext|> <|return|> <|start|> <|end|> <|message|> <|channel|> <|call|>",
        GPT_OSS,
        flags=("lstrip",),
    ),
}
