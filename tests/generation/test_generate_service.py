"""The command, and the docs' service on real workers."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from parties import Parties, wait_for
from tiny_models import VOCABULARY, stock, tiny

import hushtorch as sy
from hushtorch.cli.main import main

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text()
FILES = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))
WORDS = ["<pad>", "</s>", "<s>", "<unk>", "take", "two", "\x1b[2J"]
WORDS += [f"w{number}" for number in range(len(WORDS), VOCABULARY)]
LONG = " ".join(WORDS[10:22])
ROLES = {"holders": ["north", "south"], "dealer": "dealer"}


def write_model(folder, kind="gpt2", chat_template=None):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    (
        splitter := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        eos_token="</s>",
        pad_token="<pad>",
        bos_token="<s>",
        chat_template=chat_template,
    )
    torch.manual_seed(1)
    model = tiny(kind, tokenizer_class="TokenizersBackend").float()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)

    def answer(prompt, count, model=model):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        return tokenizer.decode(stock(model, ids, count)[0], skip_special_tokens=True)

    return model, answer


def test_the_command_continues_each_prompt(tmp_path, capsys):
    _, answer = write_model(tmp_path)
    prompts = ["--prompt", "take two w9", "--prompt", "\x1b[2J"]
    assert main(["generate", "--model", str(tmp_path), *prompts, "--max-new-tokens", "3"]) == 0
    out, err = capsys.readouterr()
    expected = [answer(each, 3).replace("\x1b", r"\x1b") for each in prompts[1::2]]
    assert out.splitlines() == expected
    assert "Generating  3/3" in err


def test_the_command_chats_with_an_encoder_decoder_whose_weights_are_shared(tmp_path, capsys):
    _, answer = write_model(tmp_path, "bart", "w30 {{ messages[0].content }} w31")
    flags = [
        "--prompt",
        "two",
        "--chat",
        "--share-weights",
        "--top-k",
        "1",
        "--max-new-tokens",
        "3",
    ]
    assert main(["generate", "--model", str(tmp_path), *flags]) == 0
    assert capsys.readouterr().out == answer("w30 two w31", 3) + "\n"


def test_the_command_takes_an_adapter(tmp_path, capsys):
    import peft

    base, answer = write_model(tmp_path / "base")
    before = answer("take two", 3)
    config = peft.LoraConfig(init_lora_weights=False, lora_alpha=400, fan_in_fan_out=True)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "lora")
    flags = ["--model", tmp_path / "base", "--adapter", tmp_path / "lora", "--max-new-tokens", 3]
    assert main(["generate", *map(str, flags), "--prompt", "take two"]) == 0
    assert before != capsys.readouterr().out.strip() == answer("take two", 3, tuned.eval())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "distilgpt2"], "write hf:OWNER/NAME"),
        (["--prompt", ""], "is empty"),
        (["--prompt", LONG, "--prompt-tokens", "5"], "--prompt-tokens 12 or more"),
        (["--chat"], "no chat template"),
        (["--temperature", "0"], "above 0"),
        (["--max-new-tokens", "0"], "at least 1"),
        (["--load", "hosted:north/writer"], "need --cluster"),
        (["--adapter", "nowhere"], "adapter_config.json"),
        (["--model", "cut"], "cannot load the model"),
    ],
)
def test_the_command_refuses_before_any_worker_starts(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hushtorch.cli.generate.command.local_cluster", None)
    write_model(tmp_path / "whole")
    (shutil.copytree(tmp_path / "whole", tmp_path / "cut") / "model.safetensors").write_bytes(b"x")
    assert main(["generate", "--model", "whole", "--prompt", "two", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_docs_first_program(tmp_path, capsys):
    _, answer = write_model(tmp_path)
    exec(FILES["generate.py"].replace("distilbert/distilgpt2", str(tmp_path)), {})
    expected = [answer(each, 8) for each in ("The patient came in with", "Take two")]
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def service(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("service")
    prompts = {"kind": "tokens", "path": "prompts.npz"} | ROLES
    client = {"inbox": "inbox", "data": {"prompts": prompts}}
    north = tomllib.loads(FILES["north/worker.toml"])
    parties = Parties(root, {"north": north, "south": {}, "dealer": {}, "client": client}, **ROLES)
    parties.model, parties.answer = write_model(root / "north" / "writer", request.param)
    published = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(root / "north" / "writer", root / "analyst" / "writer", ignore=published)
    np.savez(root / "client" / "prompts.npz", input_ids=[[4, 5, 0]], attention_mask=[[1, 1, 0]])
    with parties:
        yield parties


def test_the_owner_approves_once_for_any_prompt_up_to_the_length(service, monkeypatch, capsys):
    monkeypatch.chdir(service.root / "analyst")
    command, prompts = shlex.split(FILES["ask"])[1:], ["w8", LONG]
    with service.answering("north", always=True) as asked:
        assert main(command) == 0
        assert main([*command[:-1], LONG]) == 0
        exec(FILES["client.py"], {"prompts": prompts})
    expected = [service.answer(each, 4) for each in ["take two", LONG, *prompts]]
    assert capsys.readouterr().out.splitlines() == expected
    ((_, request),) = asked
    assert request.release.recipient == "the coordinator analyst"
    with service.answering("north", approves=False) as asked:
        assert main([*command, "--max-new-tokens", "5"]) == 1
    assert len(asked) == 1


def test_under_a_third_party_only_the_client_gets_the_text(service):
    with (
        sy.connect(service.cluster_file()) as cluster,
        service.answering("north", "client") as asked,
    ):
        model = sy.borrow(tiny(service.model.config.model_type).float(), cluster["north"], "writer")
        sy.get(sy.share(model, *cluster.holders, crypto_provider=cluster.dealer))
        found = cluster["client"].search("prompts", "#tokens")
        share = lambda x: sy.share(x, *cluster.holders, crypto_provider=cluster.dealer)  # noqa: E731
        batch = {each.description: sy.get(share(each)) for each in found}
        text = sy.generate(model, batch["input_ids"], 2, batch["attention_mask"])
        text.reveal_to(cluster["client"])
    assert {each.release.recipient for _, each in asked} == {"the worker client"}
    (file,) = wait_for(lambda: [*(service.root / "client" / "inbox").iterdir()])
    expected = stock(service.model, torch.tensor([[4, 5]]), 2)[0, 2:].tolist()
    assert np.load(file).tolist() == [[4, 5, 0, *expected]]
