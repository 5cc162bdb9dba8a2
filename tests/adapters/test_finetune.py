"""`layerswarm finetune`, and the other ways in which a user meets adapters and gradients."""

import asyncio
import csv
import json
import runpy
import sys
from pathlib import Path

import aiohttp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from layerswarm.client import LocalError, Swarm
from layerswarm.client.errors import ContextLengthError
from layerswarm.client.training.dataset import read_conversations
from layerswarm.client.training.recipe import Recipe
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.nn import RemoteLayers, RemoteLoss
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints
from support.adapters import distance
from support.gateways import gateway_in_loop
from support.network.threaded import ThreadedSwarm
from support.swarms import call_command, error_of, virtual

TURNS = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
FORGETFUL = TURNS.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
SOUND = json.dumps({"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]})


def line(*texts, **last):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    messages[-1] |= last
    return json.dumps({"messages": messages})


def with_template(tiny, target, template):
    folder = checkpoints.copy_of(tiny, target, weights=False)
    (folder / "chat_template.jinja").write_text(template + PROMPT)
    return folder


@pytest.fixture(scope="module")
def chatty(tiny, tmp_path_factory):
    """A client's folder for the tiny model, with a template that ends each turn."""
    return with_template(tiny, tmp_path_factory.mktemp("models") / "tiny", TURNS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("".join(line("x" * (number % 4) + str(number), "yes") + "\n" for number in range(12)))
    return path


@pytest.fixture(scope="module")
def addresses(tiny, home):
    with ThreadedSwarm(tiny, home / "cache") as nodes:
        nodes.start((0, 3), precision="float32")
        nodes.start((3, 6), precision="float32")
        yield nodes.addresses


def learnt_texts(folder, tmp_path, content):
    tokenizer = Tokenizer(open_checkpoint(folder, tmp_path))
    (tmp_path / "data.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    conversations = read_conversations(tmp_path / "data.jsonl", tokenizer, 512)
    return [[tokenizer.decode(each.targets[each.targets >= 0]) for each in examples] for examples in conversations]


def test_the_loss_is_on_the_assistants_tokens_and_their_end(tiny, chatty, tmp_path):
    lines = [
        line("a", "b", "c", "d|e"),
        "",
        line("a", "b", "c", "d", weight=0),
        line("a", [{"type": "text", "text": "f"}]),
    ]
    assert learnt_texts(chatty, tmp_path, "\ufeff" + "\r\n".join(lines)) == [["b<end>d|e<end>"], ["b<end>"], ["f<end>"]]
    forgetful = with_template(tiny, tmp_path / "forgetful", FORGETFUL)
    assert learnt_texts(forgetful, tmp_path, line("a", "hm|b", "c", "d")) == [["hm|b<end>", "d<end>"]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (SOUND[:-1], "It is not JSON"),
        ('{"prompt": "a"}', "missing required field `messages`"),
        (SOUND.replace("assistant", "gpt"), r"'gpt' - at `\$.messages\[1\].role`"),
        (line("a"), "no message of the assistant"),
        (line("a", "b", weight=0.5), "weight is 0 or 1, not 0.5"),
        (line("a", None), "has no content"),
        (line("a", "b" * 600), "more than the limit of 512"),
        (line("a", None, tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "call to f are not JSON"),
        (SOUND.replace("\\u00e9", "é").encode("cp1252"), "not UTF-8"),
        pytest.param("[" * 4_000_001, "longer than the limit", id="huge"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named_by_its_number(chatty, tmp_path, bad, message):
    content = f"{SOUND}\n\n".encode() + (bad if isinstance(bad, bytes) else bad.encode())
    with pytest.raises(LocalError, match=f"Line 3 of .*{message}"):
        learnt_texts(chatty, tmp_path, content)


@pytest.mark.slow
def test_the_command_trains_an_adapter_that_peft_loads(tiny, chatty, data, addresses, tmp_path):
    import peft

    out = tmp_path / "out"
    command = ["finetune", data, "--out", out, "--model", chatty, "--join", addresses[0], "--steps", 6]
    command += ["--learning-rate", 0.01, "--batch-size", 4]
    result = call_command(*command, "--rank", 4)
    assert (result.returncode, result.stdout) == (0, f"{out}\n"), result.stderr
    rows = list(csv.DictReader((out / "losses.csv").read_text().splitlines()))
    assert float(rows[6]["validation_loss"]) < 0.6 * float(rows[0]["validation_loss"])
    assert (out / "losses.png").read_bytes().startswith(b"\x89PNG")

    reference = peft.PeftModel.from_pretrained(checkpoints.load_reference(tiny), out)
    with Swarm(tiny, addresses, adapter=out) as swarm:
        ids = swarm.tokenizer.encode("<turn>assistant:yes")
        np.testing.assert_allclose(swarm.score(ids), checkpoints.reference_scores(reference, ids), rtol=0, atol=1e-3)
    assert "had another --rank" in error_of(call_command(*command, "--rank", 5))
    (out / "checkpoint.npz").write_bytes(b"PK")
    assert "is damaged" in error_of(call_command(*command, "--rank", 4))
    (out / "checkpoint.npz").unlink()
    assert "already holds adapter_config.json" in error_of(call_command(*command, "--rank", 4))


@pytest.mark.slow
@virtual
async def test_a_run_that_is_stopped_goes_on_as_torchs_optimizer_would(tiny, chatty, data, home, tmp_path, monkeypatch):
    import peft

    monkeypatch.setattr("layerswarm.client.training.folder.RunFolder.save_plot", lambda *_: None)
    recipe = Recipe(steps=4, rank=3, learning_rate=0.01, batch_size=5, modules=("v_proj", "down_proj"))

    def stop_halfway():
        if first.steps_done == 2:
            raise InterruptedError

    async with VirtualSwarm(tiny, home) as swarm:
        for layers in [(0, 3), (3, 6)]:
            await swarm.add_node(layers, precision="float32")
        client = await swarm.add_client(model=chatty)
        first = await client.prepare_finetuning(data, tmp_path, recipe)
        start = {name: torch.tensor(values) for name, values in first.trainer.lora.tensors.items()}
        with pytest.raises(InterruptedError):
            await first.run(stop_halfway)
        second = await client.prepare_finetuning(data, tmp_path, recipe)
        assert second.steps_done == 2
        await second.run()

    reference = peft.PeftModel.from_pretrained(checkpoints.load_reference(tiny), tmp_path, is_trainable=True)
    peft.set_peft_model_state_dict(reference, start)
    optimizer = torch.optim.AdamW([each for each in reference.parameters() if each.requires_grad], weight_decay=0)
    for step, found in enumerate(second.losses.training):
        batch = recipe.batch_at(step, second.examples)
        logits = torch.cat([reference(torch.tensor(each.ids)[None]).logits[0] for each in batch])
        targets = torch.cat([torch.tensor(each.targets).long() for each in batch])
        loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1)
        assert found == pytest.approx(loss.item(), rel=1e-3)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        optimizer.step()
    expected = peft.get_peft_model_state_dict(reference, save_embedding_layers=False)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert max(distance(values, expected[name].numpy()) for name, values in saved.items()) < 0.01


@virtual
async def test_a_run_goes_on_when_its_template_writes_another_date_but_not_with_other_data(tiny, data, home, tmp_path):
    recipe = Recipe(steps=1, rank=1, batch_size=1)
    days = [with_template(tiny, tmp_path / day, day + TURNS) for day in ("Monday", "Tuesday")]
    (tmp_path / "other.jsonl").write_text(data.read_text().replace("yes", "no"))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), precision="float32")
        monday, tuesday = [await swarm.add_client(model=each) for each in days]
        first = await monday.prepare_finetuning(data, tmp_path / "out", recipe)
        first._can_plot = False
        await first.run()
        assert (await tuesday.prepare_finetuning(data, tmp_path / "out", recipe)).steps_done == 1
        with pytest.raises(LocalError, match="had another data set"):
            await monday.prepare_finetuning(tmp_path / "other.jsonl", tmp_path / "out", recipe)


@virtual
async def test_a_run_that_has_begun_waits_for_room_on_a_full_node(tiny, chatty, data, home, tmp_path, caplog):
    def fill_for_a_while():
        if run.steps_done == 1:
            size_bytes = headroom.free_bytes
            headroom.take("another", size_bytes)
            asyncio.get_running_loop().call_later(20, headroom.give_back, "another", size_bytes)

    async with VirtualSwarm(tiny, home) as swarm:
        headroom = (await swarm.add_node((0, 6), precision="float32")).node._service._shard.attachments._headroom
        client = await swarm.add_client(model=chatty, wait=1)
        run = await client.prepare_finetuning(data, tmp_path, Recipe(steps=2, rank=1, batch_size=1))
        run._can_plot = False
        await run.run(fill_for_a_while)
    assert (run.steps_done, caplog.text.count("Waiting for room")) == (2, 1)


@virtual
async def test_a_line_that_the_nodes_cannot_hold_is_named_before_the_first_step(tiny, chatty, home, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join([SOUND, SOUND, line("a" * 200, "b"), SOUND]))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), precision="float32", context=128)
        client = await swarm.add_client(model=chatty)
        run = await client.prepare_finetuning(tmp_path / "data.jsonl", tmp_path / "out", Recipe(batch_size=1))
        with pytest.raises(ContextLengthError, match=r"Line 3 of .*at most 128"):
            await run.run()
    assert run.steps_done == 0


def test_the_torch_modules_pass_gradients_as_the_model_would(tiny, addresses):
    model = checkpoints.load_reference(tiny)
    torch.manual_seed(0)
    x = (0.1 * torch.randn(3, 7, 96)).requires_grad_()
    labels = torch.tensor([[-100] * 4 + [5, 6, 7], [-100] * 7, [8] * 6 + [-100]])
    output = model(inputs_embeds=x, labels=labels, output_hidden_states=True)
    with Swarm(tiny, addresses) as swarm:
        hidden = RemoteLayers(swarm, (2, 5))(RemoteLayers(swarm, (0, 2))(x))
        for found, expected in [
            (3 * RemoteLoss(swarm)(x, labels), 3 * output.loss),
            (hidden.sin().sum(), output.hidden_states[5].sin().sum()),
        ]:
            assert found.item() == pytest.approx(expected.item(), rel=1e-4)
            gradients = [torch.autograd.grad(each, x, retain_graph=True)[0].numpy() for each in (found, expected)]
            assert distance(*gradients) < 1e-3
        assert RemoteLayers(swarm)(torch.tensor([5, 6])).shape == (2, 96)
        with pytest.raises(LocalError, match="no loss"):
            RemoteLoss(swarm)(x[1], labels[1])


def test_the_example_learns_a_soft_prompt(tiny, addresses, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tiny), addresses[0], "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "prompt_tuning.py"))
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[3].split()[-1]) < float(lines[0].split()[-1])
    assert lines[4].startswith("The soft prompt gives:")


def test_chat_takes_an_adapter(tiny, addresses, loras):
    command = ["chat", "Hi", "--model", tiny, "--join", addresses[0], "--temperature", 0, "--max-tokens", 8]
    with Swarm(tiny, addresses, adapter=loras[0]) as swarm:
        tokens = swarm.chat([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=8)
        expected = "".join(token.text for token in tokens)
    assert call_command(*command, "--adapter", loras[0]).stdout.strip() == expected.strip()
    assert call_command(*command).stdout.strip() != expected.strip()


async def test_the_gateway_serves_each_adapter_under_its_name(tiny, addresses, loras, home):
    named = {"one": str(loras[0]), "two": str(loras[1])}
    async with gateway_in_loop(addresses, [tiny], home, adapters=named, aliases={"uno": "one"}) as (url, _):
        async with aiohttp.ClientSession(url) as session:

            async def first_logprob(model):
                body = {"model": model, "prompt": "Hi", "max_tokens": 1, "temperature": 0, "logprobs": 0}
                reply = await (await session.post("/v1/completions", json=body)).json()
                return reply["choices"][0]["logprobs"]["token_logprobs"][0]

            listed = [each["id"] for each in (await (await session.get("/v1/models")).json())["data"]]
            logprobs = [await first_logprob(name) for name in listed]
        assert listed == ["tiny", "one", "two", "uno"]
        assert (len(set(logprobs[:3])), logprobs[3]) == (3, pytest.approx(logprobs[1], abs=1e-4))
    with pytest.raises(LocalError, match=r"--adapter bad: .* is no PEFT adapter"):
        async with gateway_in_loop(addresses, [tiny], home, adapters={"bad": str(tiny)}):
            pass
