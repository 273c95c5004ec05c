"""DPOTrainer and GRPOTrainer beside TRL's."""

import pytest
import transformers

import snugfit
from snugfit import compat
from snugfit.compat.alignment import grpo
from tests import tiny, tiny_language
from tests.tasks.test_preference_losses import as_messages, weights

trl, datasets, peft = (pytest.importorskip(name) for name in ("trl", "datasets", "peft"))
ROWS = tiny_language.preferences(8)
LAYOUTS = {
    "texts": ROWS,
    "messages": [*map(as_messages, ROWS)],
    "implicit": [{side: f"{row['prompt']} {row[side]}" for side in ("chosen", "rejected")} for row in ROWS],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_language.save_model(
        tmp_path_factory.mktemp("base"), "llama", tiny_language.CHAT_ML, attention_dropout=0.0
    )


@pytest.fixture
def usual(tmp_path):
    common = {"output_dir": str(tmp_path), "max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "bf16": False}
    return common | {
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }


def adapter(lora):
    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")} if lora else {}


def assert_alike(ours, theirs, start, names):
    for own, other in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        wanted = [name for name in other if name.removeprefix("eval_") in names]
        assert [own[name] for name in wanted] == pytest.approx([other[name] for name in wanted], rel=1e-3, abs=1e-5)
    assert tiny.distance(weights(ours.model) - start, weights(theirs.model) - start) < 1e-3


@pytest.mark.parametrize(
    ("layout", "lora", "settings"),
    [
        ("messages", True, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        ("texts", False, {"loss_type": ["ipo"], "max_length": 14}),
        ("implicit", False, {"max_length": 9, "truncation_mode": "keep_end"}),
    ],
)
def test_dpo_gives_trls_logs_and_weights(base, usual, layout, lora, settings):
    trainers, rows = [], datasets.Dataset.from_list(LAYOUTS[layout])
    for library in (compat, trl):
        args = library.DPOConfig(
            **{"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 3} | usual | settings
        )
        transformers.set_seed(42)
        trainers.append(library.DPOTrainer(base, args=args, train_dataset=rows, eval_dataset=rows, **adapter(lora)))
        trainers[-1].model.load_state_dict(trainers[0].model.state_dict())
    start = weights(trainers[0].model)
    for trainer in trainers:
        trainer.train()
    assert_alike(*trainers, start, {"loss", "grad_norm", "rewards/margins", "rewards/chosen", "logps/rejected"})


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (False, {}),
        (True, {"beta": 0.5, "temperature": 0.7, "loss_type": "grpo", "scale_rewards": "batch"}),
        (False, {"beta": 0.5, "loss_type": "dr_grpo", "scale_rewards": "none", "gradient_accumulation_steps": 2}),
    ],
)
def test_grpo_gives_trls_logs_and_weights_on_the_same_samples(base, usual, lora, settings, monkeypatch):
    samples, generate, trainers = [], grpo.generate, []
    monkeypatch.setattr(grpo, "generate", lambda *given: samples.append(generate(*given)) or samples[-1])
    rows = datasets.Dataset.from_list(
        [{"prompt": row["prompt"]} for row in LAYOUTS["messages" if lora else "texts"]] * 2
    )
    settings = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 40, **settings}
    for library in (compat, trl):
        args = library.GRPOConfig(**usual, **settings, shuffle_dataset=False)
        trainers.append(library.GRPOTrainer(base, tiny_language.vowels, args, rows, **adapter(lora)))
        trainers[-1].model.load_state_dict(trainers[0].model.state_dict())
    start = weights(trainers[0].model)
    trainers[0].train()
    assert len({len(ids) for answers in samples for ids in answers}) > 1
    trainers[1]._generate_single_turn = lambda *given, **more: (samples.pop(0), None, None)
    trainers[1].train()
    assert_alike(*trainers, start, {"loss", "grad_norm", "reward", "reward_std", "completions/mean_length"})
    assert trainers[0].evaluate(rows.select(range(2)))["eval_reward"] > 0


def test_a_dpo_script_resumes_to_its_own_weights(base, usual):
    def trained(**resume):
        args = compat.DPOConfig(**usual | {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 2})
        (trainer := compat.DPOTrainer(base, args=args, train_dataset=ROWS)).train(**resume)
        return weights(trainer.model)

    assert trained().equal(trained(resume_from_checkpoint=f"{usual['output_dir']}/checkpoint-2"))


def test_what_is_not_supported_is_refused_by_name(base, usual):
    for make, name in [
        (lambda: compat.DPOConfig(loss_type="hinge", **usual), "loss_type='hinge'"),
        (lambda: compat.DPOConfig(sync_ref_model=True, **usual), "sync_ref_model"),
        (lambda: compat.GRPOConfig(use_vllm=True, **usual), "use_vllm"),
        (lambda: compat.GRPOConfig(num_generations=3, **usual), "num_generations=3"),
        (lambda: compat.DPOTrainer(base, args=trl.DPOConfig(ld_alpha=0.5, **usual)), "ld_alpha"),
        (lambda: compat.DPOTrainer(base, args=compat.DPOConfig(**usual), data_collator=list), "data_collator"),
        (lambda: compat.GRPOTrainer(base, len, compat.GRPOConfig(**usual), tools=[len]), "tools"),
        (lambda: compat.GRPOTrainer(base, base, compat.GRPOConfig(**usual)), "reward_funcs"),
    ]:
        with pytest.raises(snugfit.SettingsError, match=name):
            make()
    own = compat.GRPOTrainer(base, len, trl.GRPOConfig(num_generations=4, **usual))
    assert own.args.num_generations == 4
