"""SFTTrainer beside TRL's, on tiny models with dropout off: the same losses, accuracy and weights."""

import json
import random
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

import snugfit
from snugfit import compat
from snugfit.compat.sft.packing import pack
from tests import tiny, tiny_language

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

MARKED = (
    "{% if tools %}{{ tools | length }} tools{% endif %}{{ mood or '' }}"
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{{ '\\n' }}{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{{ '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
UNMARKED = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
PAIRS = tiny_language.pairs(14)
TEXTS = [{"text": f"{row['prompt']} is {row['completion']}"} for row in PAIRS]
ASKED = [
    {"prompt": [{"role": "user", "content": one}], "completion": [{"role": "assistant", "content": other}]}
    for one, other in map(dict.values, PAIRS)
]
CHATS = [{"messages": (row["prompt"] + row["completion"]) * (1 + n % 2)} for n, row in enumerate(ASKED)]
TOOL = {"type": "function", "function": {"name": "paint"}}
WITH_TOOLS = [
    row | {"tools": json.dumps([TOOL] * (n % 3)), "chat_template_kwargs": {"mood": "ab"[n % 2]}}
    for n, row in enumerate(CHATS)
]
SHAREGPT = [{"conversations": [{"from": m["role"], "value": m["content"]} for m in row["messages"]]} for row in CHATS]
TOKENS = [tiny_language.tokenizer()(row["text"]).data for row in TEXTS]
MASKED = [row | {"completion_mask": [int(n > 3) for n in range(len(row["input_ids"]))]} for row in TOKENS]
LABELLED = [row | {"labels": [-100] * 4 + row["input_ids"][4:]} for row in TOKENS]
USUAL = {"learning_rate": 0.05, "optim": "sgd", "num_train_epochs": 1, "logging_steps": 1, "bf16": False}
USUAL |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
USUAL |= {"disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "report_to": "none"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_language.save_model(tmp_path_factory.mktemp("llama"), "llama", MARKED, attention_dropout=0.0)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")


def trainer(library, model, rows, parts=None, stream=False, **settings):
    rows = datasets.Dataset.from_list(rows)
    rows = rows.to_iterable_dataset() if stream else rows
    parts = {name: part() if part is lora else part for name, part in (parts or {}).items()}
    args = library.SFTConfig(library.__name__, **USUAL | settings)
    return library.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, **parts)


def logged(one, name):
    return [line[name] for line in one.state.log_history if name in line]


def update(one):
    def weights():
        return torch.cat([weight.detach().flatten() for weight in one.model.parameters() if weight.requires_grad])

    before = weights()
    one.train()
    one.evaluate()
    return weights() - before


def both(*arguments, packed=True, **settings):
    ours, peer = (trainer(library, *arguments, **settings) for library in (compat, trl))
    with patch.object(ours._token_loss, "of_logits", wraps=ours._token_loss.of_logits) as of_logits:
        assert tiny.distance(update(ours), update(peer)) < 1e-4
    assert len(logged(ours, "loss")) > 1
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert logged(ours, name) == pytest.approx(logged(peer, name), rel=1e-4), name
    for name in ("eos_token_id", "pad_token_id"):
        assert getattr(ours.model.generation_config, name) == getattr(peer.model.generation_config, name)
    path, has_run_whole = ours._chooser.paths[True], any(call.args[-1] for call in of_logits.mock_calls)
    assert bool(path and path.is_packed and path.vocabulary.chunked) == packed != has_run_whole
    return ours, peer


CASES = {
    "text": (TEXTS, {}),
    "another field": ([{"body": row["text"]} for row in TEXTS], {"dataset_text_field": "body", "eos_token": "<|end|>"}),
    "formatted": (
        [{"a": row["text"]} for row in TEXTS],
        {"parts": {"formatting_func": lambda row: f"Q: {row['a']}"}, "max_length": 16, "truncation_mode": "keep_end"},
    ),
    "pairs with LoRA": (PAIRS, {"parts": {"peft_config": lora}, "max_length": 12, "shuffle_dataset": True}),
    "whole pairs": (PAIRS, {"completion_only_loss": False, "pad_token": "<pad>", "label_smoothing_factor": 0.1}),
    "pairs of messages": (ASKED, {"assistant_only_loss": True, "padding_free": True}),
    "tools": (WITH_TOOLS, {"assistant_only_loss": True, "parts": {"peft_config": lora}}),
    "sharegpt": (SHAREGPT, {"pad_to_multiple_of": 8}),
    "masks": (MASKED, {"completion_only_loss": True, "loss_type": "dft"}),
    "labels": (LABELLED, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
    "stream": (PAIRS, {"stream": True, "max_steps": 3, "max_length": 12}),
    "bfd": (PAIRS * 2, {"packing": True, "max_length": 16, "shuffle_dataset": True}),
    "bfd_split": (CHATS, {"packing": True, "packing_strategy": "bfd_split", "max_length": 56, "eval_packing": False}),
    "wrapped": (TEXTS, {"packing": True, "packing_strategy": "wrapped", "max_length": 24}),
    "packed stream": (TEXTS, {"packing": True, "max_length": 40, "stream": True, "max_steps": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_layout_trains_as_in_trl(base, case):
    rows, settings = CASES[case]
    both(base, rows, **settings)


def test_accuracy_and_tokens_are_logged_as_in_trl(base):
    settings = {"gradient_accumulation_steps": 1, "learning_rate": 0.5, "per_device_eval_batch_size": 14}
    ours, peer = both(base, CHATS, **settings)
    assert max(logged(ours, "mean_token_accuracy")) > 0.1
    for name in ("mean_token_accuracy", "num_tokens", "eval_mean_token_accuracy", "eval_num_tokens"):
        assert logged(ours, name) == pytest.approx(logged(peer, name)), name
    assert ours.evaluate(ASKED)["eval_loss"] < logged(ours, "loss")[0]
    assert ours.predict(CHATS[:2]).predictions.shape[::2] == (2, ours.model.config.vocab_size)


def test_a_mixture_of_experts_gets_its_balancing_loss(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "attention_dropout": 0.0}
    both(tiny_language.save_model(tmp_path / "moe", "llama", **experts), TEXTS, router_aux_loss_coef=0.5, packed=False)


def test_a_learnt_prompt_runs_whole(base):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    both(base, PAIRS, {"peft_config": config}, learning_rate=1.0, packed=False)


def test_a_template_is_taken_from_another_tokenizer(tmp_path):
    donor = tiny_language.tokenizer(template=MARKED.replace("<|end|>", "<|done|>"))
    donor.add_special_tokens({"eos_token": "<|done|>"})
    donor.save_pretrained("donor")
    plain = tiny_language.save_model(tmp_path / "plain", "llama", attention_dropout=0.0, tie_word_embeddings=False)
    ours, peer = both(plain, CHATS, {"peft_config": lora}, chat_template_path="donor")
    assert ours.processing_class.get_vocab() == peer.processing_class.get_vocab()


def test_a_template_needs_no_generation_markers(base):
    Path("unmarked.jinja").write_text(UNMARKED)
    ours = trainer(compat, base, WITH_TOOLS, assistant_only_loss=True, chat_template_path="unmarked.jinja")
    peer = trainer(trl, base, WITH_TOOLS, assistant_only_loss=True)
    assert ours.processing_class.chat_template == UNMARKED
    assert ours.train_dataset["labels"][:] == peer.train_dataset["labels"][:]


@pytest.mark.parametrize(
    ("end", "trained"),
    [
        ("{{ '</s>' if loop.last else '<|end|>' }}", "a<|end|>b</s>"),
        ("", "a<|start|>b</s>"),
    ],
)
def test_each_turn_is_trained_with_a_token_that_stops_it(base, end, trained):
    cue = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    turn = "<|start|>{{ m.role }}:{{ m.content }}"
    Path("own.jinja").write_text("{% for m in messages %}" + turn + end + "{% endfor %}" + cue)
    turns = [{"role": "assistant" if text in "ab" else "user", "content": text} for text in "?a?b"]
    one = trainer(compat, base, [{"messages": turns}], assistant_only_loss=True, chat_template_path="own.jinja")
    assert one.processing_class.decode([label for label in one.train_dataset[0]["labels"] if label >= 0]) == trained


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_rows_are_packed_as_in_trl(strategy):
    generator = random.Random(0)
    ids = [[number] * generator.randint(1, 45) for number in range(400)]
    rows = {"input_ids": ids, "labels": ids}
    assert pack(rows, 32, strategy) == trl.pack_dataset(datasets.Dataset.from_dict(rows), 32, strategy).to_dict()


def test_the_defaults_are_those_of_trl():
    ours, peer = (vars(library.SFTConfig("out", use_cpu=True)) for library in (compat, trl))
    own = {field for kind in trl.SFTConfig.__mro__[:2] for field in kind.__annotations__}
    assert {name: ours[name] for name in own} == {name: peer[name] for name in own}
    flags = ["--output_dir", "o", "--fp16", "--packing", "--model_init_kwargs", '{"dtype": "float16"}']
    (args,) = transformers.HfArgumentParser(compat.SFTConfig).parse_args_into_dataclasses(flags)
    assert (args.bf16, args.packing, args.model_init_kwargs) == (False, True, {"dtype": "float16"})


def test_an_older_script(base):
    def in_batches(rows):
        return [f"{rows['a'][n]}!" for n in range(len(rows["a"]))]

    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny_language.tokenizer()
    args = transformers.TrainingArguments("out", **USUAL)
    one = compat.SFTTrainer(
        model, args, train_dataset=[{"a": "abc"}, {"a": "defgh"}], tokenizer=tokenizer, max_seq_length=5,
        formatting_func=in_batches,
    )  # fmt: skip
    assert tokenizer.batch_decode(one.train_dataset["input_ids"][:]) == ["abc!</s>", "defgh"]
    assert (one.args.learning_rate, one.args.gradient_checkpointing, one.train().global_step) == (0.05, False, 1)


def test_cut_rows_and_those_without_a_target_are_reported(base, capsys):
    rows = [{"prompt": "p" * length, "completion": "cc"} for length in (2, 6, 8, 9)]
    assert len(trainer(compat, base, rows, max_length=8).train_dataset) == 2
    said = capsys.readouterr().err
    assert "3 of 4 training rows are longer than max_length=8, so 8 tokens are cut" in said
    assert "2 of 4 training rows are left with no target, and so left out" in said
    trainer(compat, base, rows, stream=True, max_length=8, max_steps=1).train()
    assert capsys.readouterr().err.count("Some rows of the training data are left with no target") == 1


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        (TEXTS, {"assistant_only_loss": True}, "needs conversations"),
        (TEXTS, {"activation_offloading": True}, "activation_offloading is not supported"),
        (TEXTS, {"dataset_kwargs": {"add_special_tokens": False}}, "not 'add_special_tokens'"),
        (TEXTS, {"loss_type": "kl"}, "loss_type cannot be 'kl'"),
        (TEXTS, {"packing": True, "max_length": None}, "Give max_length"),
        (TEXTS, {"packing": True, "parts": {"data_collator": len}}, "attend to each other"),
        (TEXTS, {"eos_token": "<stop>"}, "'<stop>' is not in the tokenizer's vocabulary"),
        (TEXTS, {"router_aux_loss_coef": 0.1}, "mixture of experts"),
        (TEXTS, {"parts": {"infinite": True}}, "does not support 'infinite'"),
        (PAIRS, {"parts": {"formatting_func": str}}, "completion_only_loss=False"),
        (PAIRS, {"max_length": 2}, "None of the 14 training rows has a target"),
        ([{"body": "a"}], {}, "columns 'body'"),
        ([{"text": "a", "image": "a.png"}], {}, "text alone"),
        ([{"text": "a"}, {"text": None}], {}, "must be a string"),
        ([{"messages": ASKED[0]["prompt"]}], {"assistant_only_loss": True}, "roles 'user' has no target"),
        (MASKED, {"dataset_kwargs": {"skip_prepare_dataset": True}}, "has not been prepared"),
    ],
)
def test_what_cannot_work_is_refused(base, rows, settings, said):
    with pytest.raises(snugfit.UserError, match=said):
        trainer(compat, base, rows, **settings).train()


def test_the_example_runs_and_resumes(base, monkeypatch):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    script, flags = (
        Path(__file__).parents[2] / "examples" / "sft_script.py",
        "--use_cpu --bf16 false --logging_steps 1 --save_steps 3",
    )
    monkeypatch.setattr("sys.argv", ["", base, "rows.jsonl", "--output_dir", "out", *flags.split()])
    whole = runpy.run_path(str(script))["trainer"]
    assert whole._chooser.paths[True].is_packed
    assert Path("out/adapter_model.safetensors").is_file()
    monkeypatch.setattr("sys.argv", [*sys.argv, "--resume_from_checkpoint", "out/checkpoint-3"])
    resumed = runpy.run_path(str(script))["trainer"]
    for name in ("learning_rate", "grad_norm", "loss", "num_tokens"):
        assert logged(resumed, name) == pytest.approx(logged(whole, name))
