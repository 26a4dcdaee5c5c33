"""From a user's file to batches."""

import json
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples import conversations
from examples.packing import Batch, Batches
from optax_mp._fusion import documents
from tests.integration import families

TOKENIZER = families.tokenizer()
PAIRS = [("Añadir\n\n1 + 1", "2"), ("Who?\u2028", "Me.")]


def turns(*texts):
    return [{"role": role, "content": x} for role, x in zip(["user", "assistant"] * 9, texts)]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


MESSAGES = [{"messages": turns(*pair)} for pair in PAIRS]
ALPACA = [
    {"instruction": "Añadir", "input": "1 + 1", "output": "2", "text": "### Response: 2"},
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
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
            for a, b in PAIRS
        ]
    ),
    "nulls.jsonl": lines({"text": None, "tools": None, "label": True} | x for x in MESSAGES),
    "ultrachat.jsonl": lines({"prompt": x["messages"][0]["content"]} | x for x in MESSAGES),
    "misnamed.txt": lines(MESSAGES, ensure_ascii=False),
    "windows.JSONL": "\ufeff" + lines(MESSAGES).replace("\n", "\r\n\r\n"),
    "indented.jsonl": lines(MESSAGES, indent=2).rstrip(),
}


def read(tmp_path, text, name="data.jsonl", length=99, tokenizer=TOKENIZER, columns=None):
    (tmp_path / name).write_bytes(text.encode())
    reader = conversations.Reader(tokenizer, length, columns or {}, datetime(2020, 2, 3))
    return [x for row in reader.read(tmp_path / name) for x in row]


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
        "[]b</s>",
        "[]d</s>",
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
        ('{"messages": [{"from": "bard", "value": "a"}]}', 'row 3 of .*needs a "role"'),
        ('{"prompt": "a", "completion": 4}', "row 3 of .*must be text"),
        ('{"instruction": "a", "context": "b", "output": "c"}', "row 3 .*--columns input=context"),
        ('{"text": "a b", "summary": "a"}', "row 3 .*--columns prompt=text completion=summary"),
        ('{"prompt": "a", "completion": "b", "label": false}', "row 3 .*the answer is bad"),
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
    for name, cause in {"data.parquet": "Parquet", "data.jsonl.gz": "Unpack"}.items():
        with pytest.raises(SystemExit, match=cause):
            read(tmp_path, "", name)
    with pytest.raises(SystemExit, match="no chat template"):
        read(tmp_path, lines(MESSAGES), tokenizer=families.tokenizer(None))


@pytest.mark.parametrize("text", ["one\ntwo", "\ufeffone\r\ntwo", "<s>one\ntwo</s>"])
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


def test_columns_name_a_files_own_fields(tmp_path):
    text = lines([{"question": "a", "passage": "b", "text": "c", "score": 3}])
    columns = dict(question="prompt", passage="input", text="completion", score="ignore")
    assert shown(read(tmp_path, text, columns=columns)) == [
        ("<s>user\na\n\nb</s>\n<s>assistant\nc</s>", "c</s>")
    ]


def test_a_model_with_no_template_learns_completions_and_text_beside_null(tmp_path):
    text = lines([{"prompt": "1 + 1 =", "completion": " 2"}, {"text": "a", "messages": None}])
    found = shown(read(tmp_path, text, tokenizer=families.tokenizer(None)))
    assert found == [("<s>1 + 1 = 2</s>", " 2</s>"), ("<s>a</s>", "<s>a</s>")]


CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}"
)
WITH_CALLS = families.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
# One of each kind that published models have.
TEMPLATES = {
    "plain": families.TEMPLATE,
    "with calls": WITH_CALLS,
    "system in the last question": (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        "{{ m.content }}" + CALLS + "</s>{% else %}[I]{% if loop.last and messages[0].role == "
        "'system' %}{{ messages[0].content }}|{% endif %}{{ m.content }}[/I]{% endif %}{% endfor %}"
    ),
    "thinking": (
        "{% for m in messages %}<s>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif loop.last %}<think>{{ m.reasoning_content }}</think>{{ m.content }}{% else %}"
        "{{ m.content }}{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    "opens a thought": families.TEMPLATE.replace("<s>assistant\n", "<s>assistant\n<think>"),
    "no system": families.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    "dated": "{{ strftime_now('%d %b %Y') }}" + families.TEMPLATE,
    "no end": families.TEMPLATE.replace("</s>", ""),
}
TOKENIZERS = {name: families.tokenizer(x) for name, x in TEMPLATES.items()}
SYSTEM = {"role": "system", "content": "s"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
ASKED = turns("a")


@pytest.mark.parametrize(
    ("template", "row", "prompt", "learned"),
    [
        ("with calls", {"messages": [*ASKED, CALL]}, None, 'f{"x": 1}</s>'),
        (
            "system in the last question",
            {"messages": [SYSTEM, *turns("a", "b")]},
            "<s>[I]s|a[/I]",
            "b</s>",
        ),
        (
            "system in the last question",
            {"messages": [SYSTEM, *ASKED, CALL]},
            "<s>[I]s|a[/I]",
            'f{"x": 1}</s>',
        ),
        (
            "plain",
            {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]},
            None,
            "d</s>",
        ),
        ("thinking", {"messages": turns("a", "b")}, None, "<think></think>b</s>"),
        ("thinking", {"messages": turns("a", "b"), "enable_thinking": False}, None, "b</s>"),
        (
            "dated",
            {"messages": turns("a", "b")},
            "03 Feb 2020<s>user\na</s>\n<s>assistant\n",
            "b</s>",
        ),
        ("no end", {"messages": turns("a", "b")}, None, "b\n</s>"),
    ],
)
def test_what_each_kind_of_template_learns(tmp_path, template, row, prompt, learned):
    ((whole, found),) = shown(read(tmp_path, lines([row]), tokenizer=TOKENIZERS[template]))
    assert found == learned
    assert prompt is None or whole == prompt + learned


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("plain", {"messages": [*ASKED, CALL]}, "drops a tool call"),
        ("plain", MESSAGES[0] | {"tools": [{"name": "f"}]}, "drops the tools"),
        ("no system", {"messages": [SYSTEM, *turns("a", "b")]}, "drops the content of a system"),
        (
            "plain",
            {"messages": [*ASKED, turns("", "b")[1] | {"thinking": "c"}]},
            "drops the thinking",
        ),
        ("opens a thought", MESSAGES[0], "give the answer one"),
    ],
)
def test_what_a_template_drops_is_refused(tmp_path, template, row, cause):
    with pytest.raises(SystemExit, match=f"row 1 of .*{cause}"):
        read(tmp_path, lines([row]), tokenizer=TOKENIZERS[template])


@pytest.mark.parametrize("template", TEMPLATES)
@given(
    texts=st.lists(st.text("ab \n<é", min_size=1).filter(str.strip), min_size=2, max_size=6),
    has_a_system=st.booleans(),
    thinks=st.booleans(),
)
def test_the_tokens_before_each_answer_are_the_templates_prompt(
    tmp_path_factory, template, texts, has_a_system, thinks
):
    tokenizer, messages = TOKENIZERS[template], [SYSTEM] * has_a_system + turns(*texts)
    row = {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinks}}
    arguments = tmp_path_factory.getbasetemp(), lines([row]), "data.jsonl", 9999, tokenizer
    if template == "opens a thought" or (template == "no system" and has_a_system):
        with pytest.raises(SystemExit, match="row 1 of"):
            read(*arguments)
        return
    dated = "03 Feb 2020" + families.TEMPLATE if template == "dated" else None
    options = dict(enable_thinking=thinks, chat_template=dated)
    expected = [
        tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True, **options).input_ids
        for i, x in enumerate(messages)
        if x["role"] == "assistant"
    ]
    found = [
        tokens[: start + 1].tolist()
        for tokens, learned in read(*arguments)
        for start in np.flatnonzero(learned[1:] & ~learned[:-1])
    ]
    assert found == expected


def test_an_example_is_shown_with_what_is_learned(tmp_path):
    (example,) = read(tmp_path, lines([{"messages": turns("a", "b", "c", "d")}]))
    text = conversations.Reader(TOKENIZER, 99, {}, datetime.now()).shown(example)
    assert text == "<s>user\na</s>\n<s>assistant\n«b</s>»\n<s>user\nc</s>\n<s>assistant\n«d</s>»"


@pytest.mark.parametrize(
    ("length", "median", "fullness"), [(2048, 400, 0.97), (8192, 500, 0.97), (2048, 8, 0)]
)
def test_rows_are_full_and_have_no_more_documents_than_the_kernel_takes(length, median, fullness):
    sizes = np.random.default_rng(0).lognormal(np.log(median), 0.9, 2000).clip(2, length + 1)
    examples = [
        conversations.Example(np.ones(n, np.int32), np.ones(n, bool)) for n in sizes.astype(int)
    ]
    batches = Batches(examples, Batch.empty(1, length, True))
    rows = np.concatenate([batches.batch(x).documents for x in range(len(batches))])
    assert np.count_nonzero(rows) == (sizes.astype(int) - 1).sum() >= fullness * rows.size
    assert 1 + np.count_nonzero(np.diff(rows), axis=1).max() <= documents.MOST
