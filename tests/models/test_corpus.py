"""How `observe` and `verify` turn texts, records and chats into windows of tokens."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from test_observe import OBSERVE, TEXT, save

pytestmark = pytest.mark.consumers


def test_a_tokenizer_need_not_know_every_text(run, report):
    from tokenizers import Tokenizer, models

    def use(vocabulary):
        inner = Tokenizer.from_file("model/tokenizer.json")
        inner.model = vocabulary
        inner.save("model/tokenizer.json")

    save("LlamaForCausalLM")
    use(models.BPE({"w": 0, "1": 1, "<s>": 2}, []))  # it drops what it does not know
    assert report("observe model --text text.txt")["tokens"] == 1 + TEXT.count("w") + TEXT.count(
        "1"
    )
    use(models.BPE({"<s>": 2}, []))
    assert "no text of two tokens" in run(OBSERVE, status=2).stderr
    use(models.WordLevel({"<s>": 2}, "?"))  # it raises an error
    assert "tokenizer refuses the text" in run(OBSERVE, status=2).stderr


PLAIN = ["w1 w2 user w3", "w4 w5"]
TURNS = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4"}]


def test_records_give_the_same_statistics_however_they_are_saved(run):
    save("LlamaForCausalLM")

    def lines(records, end="\n"):
        return end.join(map(json.dumps, records))

    def statistics(content, flags="", name="text.jsonl"):
        Path(name).write_bytes(content.encode())
        run("observe model --diagonal -o seen.safetensors --text", name, flags)
        return load_file("seen.safetensors")["lm_head.squares"].tolist()

    records = [{"id": 7, "text": text} for text in PLAIN]
    want = statistics(lines(PLAIN))
    assert statistics("\ufeff" + lines(records, "\r\n\r\n") + "\r\n") == want
    assert statistics(lines([*records, {"text": ""}, {"text": None}])) == want
    assert statistics(json.dumps(records, indent=2), name="text.JSON") == want
    parts = [{"q": "w1 w2", "a": "user w3", "text": "w9"}, {"q": "w4", "a": "w5"}]
    assert statistics(lines(parts), "--field q --field a", "parts.txt") == want
    chat = statistics("user w3 assistant w4", name="chat.txt")
    shared = [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4"}]
    assert statistics(lines([{"messages": TURNS}])) == statistics(lines([TURNS])) == chat != want
    assert statistics(lines([{"conversations": shared}])) == chat


@pytest.mark.parametrize("as_text", [False, True])
def test_a_chat_keeps_its_tools_and_calls_in_observe_and_in_verify(as_text, report):
    save("LlamaForCausalLM")
    Path("model/chat_template.jinja").write_text(
        "{% for tool in tools %}{{ tool.name }} {% endfor %}{% for turn in messages %}"
        "{{ turn.content + ' ' }}{% for call in turn.tool_calls %}"
        "{% for key, value in call.function.arguments.items() %}{{ key }} {{ value }} "
        "{% endfor %}{% endfor %}{% endfor %}"
    )
    written = json.dumps if as_text else lambda value: value
    call = {"function": {"name": "w1", "arguments": written({"w6": "w7"})}}
    turns = [
        {"role": "system", "content": "w3"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    record = {"messages": turns, "tools": written([{"name": "w1"}, {"name": "w2"}])}
    Path("chat.jsonl").write_text(json.dumps(record))
    assert report("observe model --text chat.jsonl --dry-run")["tokens"] == 1 + 5
    assert report("verify model model --text chat.jsonl")["positions"] == 5


def test_files_share_the_tokens_and_a_long_one_is_not_tokenized_to_its_end(folder):
    from qtool.models.calibration.text import Text, TextFile
    from qtool.models.frameworks.corpus import read_windows

    model, tokenizer = save("LlamaForCausalLM")
    lengths = []

    def counting(text, **options):
        lengths.append(len(text))
        return tokenizer(text, **options)

    files = TextFile("a", "w100 " * 100_000), TextFile("b", "w101 " * 100_000)
    windows, whole = read_windows(Text(files, (), 10, 35), counting, model.config)
    found = [(int(window[0, -1]), window.numel()) for window in windows]
    assert found == [(105, 10), (106, 10), (105, 10), (106, 5)]
    assert not whole and max(lengths) < 1000
