"""Tiny checkpoints, written by transformers."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIALS = ["<pad>", "<end>", "<turn>", "<stop>"]
VOCAB_SIZE = 256 + len(SPECIALS)
TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% endfor %}<turn>assistant:"
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}

transformers.utils.logging.disable_progress_bar()


def byte_tokenizer():
    vocab = {text: index for index, text in enumerate([*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))
    return folder


def random_model(model_type="llama", seed=0, **settings):
    """Norm weights and biases are random too, so that leaving one out shows."""
    torch.manual_seed(seed)
    ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    sizes = {} if model_type in ("gpt2", "gemma3") else SIZES
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **(ids | sizes | settings))
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            centre = 1.0 if parameter.ndim == 1 and name.endswith("weight") and "gemma" not in model_type else 0.0
            parameter.normal_(centre, 0.3 if parameter.ndim == 1 else 0.1)
            parameter.copy_(parameter.bfloat16())
    return model.eval()


def parrot(folder, *lines, tokenizer=None):
    """Save a model that follows each token of a line with the next. No token may occur twice."""
    tokenizer = tokenizer or byte_tokenizer()
    model = random_model(tie_word_embeddings=False, eos_token_id=[1, 3], vocab_size=tokenizer.get_vocab_size())
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "embed" not in name:
                parameter.fill_("norm" in name)
        for line in lines:
            ids = tokenizer.encode(line).ids
            model.lm_head.weight[ids[1:]] += 5 * model.model.embed_tokens.weight[ids[:-1]]
    return save(model, folder, tokenizer)


def reference_scores(model, ids):
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].numpy()


def load_reference(source, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation="eager")


def copy_of(folder, target, *, weights=True, **config):
    shutil.copytree(folder, target, ignore=None if weights else shutil.ignore_patterns("*.safetensors*"))
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target
