"""Which tokens of a conversation are trained, in every layout and under templates with no markers."""

import json
import re

import numpy as np
import pytest

import snugfit
from snugfit import Recipe
from snugfit.data.examples import stream_examples
from snugfit.data.formats.readers import read_table
from snugfit.data.schema.infer_task import infer_task
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.sample import Sample
from snugfit.data.store.sequences import NO_TARGET
from snugfit.models.source import ModelSource
from snugfit.tasks.language.problem import Limits
from tests import tiny, tiny_language
from tests.tiny_language import CHAT_ML

# As Mistral's does, it moves the system turn into the last user turn, so no start of a conversation is a prefix of it.
MOVING = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
# As Qwen3's does, it gives only the last answer a thought.
THINKING = CHAT_ML.replace("{{ m.content", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content")
ENDLESS = (
    "{% for m in messages %}{{ m.role }}> {{ m.content }}|{% endfor %}{{ 'assistant> ' if add_generation_prompt }}"
)
STRICT = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHAT_ML


def turns(*texts, roles=("user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles * len(texts), texts, strict=False)]


TALK = [{"role": "system", "content": "be"}, *turns("yes", "yes", "and?", "no")]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2.5}'}}
TOOL_TALK = {
    "messages": [
        *turns("sum?"),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "3.5"},
        {"role": "assistant", "content": "It is 3.5"},
    ],
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {"maxItems": 2}}}],
}


def encode(rows, template=None, max_length=500, **recipe):
    """For each row, its whole text and its runs of trained tokens."""
    table, tokenizer = read_table(rows), tiny_language.tokenizer(template=template)
    tokenizer.pad_token = tokenizer.eos_token
    schema = infer_task(table, Sample.of(table), Recipe(**recipe), lambda: Outline("decoder"))
    task = schema.spec.problem_class()(ModelSource("tiny", tiny.config("gpt2"), tokenizer), schema, Limits(max_length))
    sequences, found = task.encode(next(stream_examples(table, schema))).sequences, []
    for inputs, targets in zip(sequences.inputs.rows(), sequences.targets.rows(), strict=True):
        assert all(target in (NO_TARGET, following) for target, following in zip(targets, inputs[1:], strict=False))
        runs = np.split(targets, np.flatnonzero(np.diff(targets == NO_TARGET)) + 1)
        found.append((tokenizer.decode(inputs), [tokenizer.decode(run) for run in runs if run[0] != NO_TARGET]))
    return found


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (None, ["yes</s>", "no</s>"]),
        (CHAT_ML, ["yes<|end|>", "no<|end|>"]),
        (MOVING, ["yes</s>", "no</s>"]),
        (THINKING, ["yes<|end|>", "<think></think>no<|end|>"]),
        (ENDLESS, ["yes</s>", "no</s>"]),
    ],
    ids=["plain", "chatml", "moving", "thinking", "endless"],
)
def test_only_assistant_turns_and_their_stop_token_are_trained(template, trained):
    assert encode([{"messages": TALK}], template)[0][1] == trained


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": who, "value": t["content"]}
                for who, t in zip(["system", *["human", "gpt"] * 2], TALK, strict=True)
            ]
        },
        {"system": "be", "messages": TALK[1:]},
        {"messages": json.dumps(TALK)},
        {"messages": repr(TALK)},
        {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in TALK]},
        {"messages": [*TALK, {"role": "user", "content": "bye"}]},
        {"prompt": TALK[:-1], "completion": TALK[-1:]},
        {"system": "be", "history": [["yes", "yes"]], "instruction": "and?", "input": "", "output": "no"},
    ],
)
def test_every_layout_gives_the_same_tokens(row):
    assert encode([row], CHAT_ML) == encode([{"messages": TALK}], CHAT_ML)


def test_alpaca_joins_its_instruction_and_input():
    row = {"instruction": "Add", "input": "1 2", "output": "3", "text": "all of it again"}
    assert encode([row]) == [("User:\nAdd\n\n1 2\nAssistant:\n3", ["3</s>"])]


def test_a_turn_of_weight_zero_is_context_only():
    assert encode([{"messages": [*TALK[:2], {**TALK[2], "weight": 0}, *TALK[3:]]}])[0][1] == ["no</s>"]


@pytest.mark.parametrize(("template", "stop"), [(None, "</s>"), (CHAT_ML, "<|end|>")])
def test_tool_calls_are_trained_and_their_results_are_not(tmp_path, template, stop):
    (path := tmp_path / "tools.jsonl").write_text(json.dumps(TOOL_TALK))
    [(text, trained)] = encode(path, template)
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2.5}}</tool_call>'
    assert trained == [call + stop, "It is 3.5" + stop]
    assert '"maxItems": 2' in text
    assert text.count("3.5") == 2


def test_a_template_that_wants_a_call_before_each_result_still_shows_its_turns():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson }}[INST]{{ m.content }} [/INST]"
        "{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function.name }}</s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% elif loop.previtem.tool_calls %}[RESULT]{{ m.content }}[/RESULT]"
        "{% else %}{{ raise_exception('no call') }}{% endif %}{% endfor %}"
    )
    assert encode([TOOL_TALK], template)[0][1] == ["[CALL]add</s>", "It is 3.5</s>"]


def test_a_truncated_turn_keeps_what_survives_and_learns_no_false_stop():
    assert encode([{"messages": turns("q", "0123456789")}], max_length=len("User:\nq\nAssistant:\n") + 4)[0][1] == [
        "0123"
    ]


def test_causal_lm_trains_completions_alone_and_all_of_long_plain_text():
    assert encode([{"prompt": "a b", "completion": "cd"}], task="causal-lm") == [("a b\ncd", ["cd</s>"])]
    pieces = encode([{"text": "0123456789"}, {"text": "ab"}], max_length=5)
    assert [runs for _, runs in pieces] == [["1234"], ["b</s>"], ["5678"], ["9</s>"]]


def test_rows_with_no_target_left_are_counted_and_left_out(train, tmp_path, capsys):
    rows = [*tiny_language.pairs(8), *[{"prompt": "x" * 90, "completion": "y"}] * 3]
    seen, model = [], tiny_language.save_model(tmp_path / "gpt2", "gpt2")
    train(rows, model=model, max_length=60, eval_size=0, epochs=1, callbacks=[lambda step: seen.extend(step.row_ids)])
    assert "3 of 11 rows are left with no target" in capsys.readouterr().err
    assert sorted(seen) == list(range(8))
    with pytest.raises(snugfit.DataError, match="Raise --max-length"):
        train(rows, model=model, max_length=8, out="none")


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "conversation is empty"),
        (None, "conversation is empty"),
        (
            turns("a", "b", roles=("user", "asistant")),
            "turn 2: the role 'asistant' is unknown. Did you mean 'assistant'",
        ),
        (turns("a"), "no assistant turn"),
        (turns("a", " "), "turn 2: the assistant's turn is empty"),
        ([{"role": "user"}], "turn 1: the turn has no content"),
        (["hello"], "not a list of turns"),
        (turns([{"type": "input_audio"}], "b"), "not text"),
        ([*turns("a"), {"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}], "tool call needs"),
        (TALK, "template refuses the conversation (no system role)"),
    ],
)
def test_a_bad_conversation_names_its_line(tmp_path, messages, problem):
    good = json.dumps({"messages": turns("a", "b")})
    (path := tmp_path / "chat.jsonl").write_text(f"{good}\n\n{json.dumps({'messages': messages})}\n{good}\n")
    with pytest.raises(snugfit.DataError, match=rf"line 3\b.*{re.escape(problem)}"):
        encode(path, STRICT)
