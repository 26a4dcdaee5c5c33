"""From a user's file to batches."""

import json

import numpy as np
import pytest

from examples import conversations
from examples.packing import Batch, Batches
from tests.integration import families

TOKENIZER = families.tokenizer()
PAIRS = [("Añadir\n\n1 + 1", "2"), ("Who?\u2028", "Me.")]


def turns(*texts):
    return [{"role": role, "content": x} for role, x in zip(["user", "assistant"] * 9, texts)]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


MESSAGES = [{"messages": turns(*pair)} for pair in PAIRS]
ALPACA = [
    {"instruction": "Añadir", "input": "1 + 1", "output": "2", "text": "as a prompt"},
    {"instruction": PAIRS[1][0], "input": "", "output": "Me."},
]
FILES = {
    "messages.jsonl": lines(MESSAGES),
    "a list.json": json.dumps(MESSAGES, indent=2),
    "prompts.jsonl": lines({"prompt": a, "completion": b, "id": 1} for a, b in PAIRS),
    "turns.jsonl": lines(
        {"prompt": x["messages"][:1], "completion": x["messages"][1:]} for x in MESSAGES
    ),
    "parts.jsonl": lines(
        {"messages": turns(*([{"type": "text", "text": x}] for x in p))} for p in PAIRS
    ),
    "alpaca.json": json.dumps(ALPACA),
    "misnamed.txt": lines(MESSAGES, ensure_ascii=False),
    "windows.JSONL": "\ufeff" + lines(MESSAGES).replace("\n", "\r\n\r\n"),
    "indented.jsonl": lines(MESSAGES, indent=2).rstrip(),
}


def read(tmp_path, text, name="data.jsonl", length=99, tokenizer=TOKENIZER):
    (tmp_path / name).write_bytes(text.encode())
    return [x for row in conversations.read(tmp_path / name, tokenizer, length) for x in row]


def shown(examples):
    return [tuple(map(TOKENIZER.decode, (x.tokens, x.tokens[x.learned]))) for x in examples]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_tokens_and_only_the_answers_count(tmp_path, name):
    expected = [(f"<s>user\n{a}</s>\n<s>assistant\n{b}</s>", f"{b}</s>") for a, b in PAIRS]
    assert shown(read(tmp_path, FILES[name], name)) == expected


def test_turns_that_a_template_rewrites_are_learned_as_they_are_generated(tmp_path):
    text = lines([{"messages": turns("a", "b", "c", "d")}])
    assert [learned for _, learned in shown(read(tmp_path, text))] == ["b</s>d</s>"]
    thinking = "{% if loop.last and m.role == 'assistant' %}[]{% endif %}{{ m.content }}"
    tokenizer = families.tokenizer(families.TEMPLATE.replace("{{ m.content }}", thinking))
    assert [x for _, x in shown(read(tmp_path, text, tokenizer=tokenizer))] == [
        "[]d</s>",
        "[]b</s>",
    ]


def test_rows_that_are_cut_or_empty_are_counted(tmp_path, capsys):
    rows = turns("a", "b"), turns("a", "b" * 99), turns("a" * 99, "b"), turns("a"), turns("a", " ")
    assert len(read(tmp_path, lines({"messages": x} for x in rows), length=40)) == 2
    assert "5 rows: 2 are cut at --length 40, and 3 have no token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"messages": [', "Line 3 of .* is no JSON"),
        ('{"question": "a"}', r"row 3 of .*fields \['question'\]"),
        ('{"messages": [{"from": "gpt", "value": "a"}]}', 'row 3 of .*needs a "role"'),
        ('{"prompt": "a", "completion": 4}', "row 3 of .*must be text"),
        ('{"messages": 4}', "row 3 of"),
        ("4", "row 3 of .*no object"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(tmp_path, row, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path, lines(MESSAGES) + row)


def test_a_table_and_a_model_with_no_template_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="is a table"):
        read(tmp_path, "prompt,completion", "data.csv")
    with pytest.raises(SystemExit, match="no chat template"):
        read(tmp_path, lines(MESSAGES), tokenizer=families.tokenizer(None))


@pytest.mark.parametrize("text", ["one\ntwo", "\ufeffone\r\ntwo"])
def test_a_text_has_its_start_and_its_end(tmp_path, text):
    pieces = [x for x, _ in shown(read(tmp_path, text, "data.txt", length=5))]
    assert pieces == ["<s>one\nt", "<s>wo</s>"]


def test_a_pass_has_each_example_once_and_apart(tmp_path):
    examples = read(tmp_path, lines({"messages": turns("a", "b" * n)} for n in range(1, 20)))
    batches, found = Batches(examples, Batch.empty(1, 99, True), seed=1), []
    for batch in map(batches.batch, range(len(batches))):
        owns = (batch.documents == x for x in np.unique(batch.documents[batch.learned]))
        found += [TOKENIZER.decode(batch.targets[own & batch.learned]) for own in owns]
    assert sorted(found) == sorted("b" * n + "</s>" for n in range(1, 20))
    assert len(batches) < 10
