"""Reinforcement learning on a reward."""

import math

import numpy as np
import pytest

import snugfit
from snugfit.batching import Cost
from snugfit.data.store.tokens import Tokens
from snugfit.tasks.alignment.rewards import is_exact
from snugfit.tasks.alignment.rollouts import Groups, Policy, Rollouts, answered
from tests import tiny, tiny_architectures, tiny_language
from tests.tasks.test_preference_training import stop_at
from tests.tiny_language import head_of, vowels

ROWS = [
    {"prompt": row["prompt"], "answer": row["completion"], "level": n} for n, row in enumerate(tiny_language.pairs(12))
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_language.save_model(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture
def grpo(train, base):
    usual = {"model": base, "reward": vowels, "max_target_length": 6, "group_size": 4, "batch_size": 4, "max_steps": 3}
    return lambda rows=ROWS, out="run", **settings: train(rows, out, **usual | settings)


def test_it_learns_and_shows_its_rewards(grpo, capsys):
    run = grpo(test=ROWS[:4], max_steps=30, lr=1e-2, group_size=8)
    first, *_, last = (line["stats"] for line in tiny.log_of(run.path))
    assert first.keys() == {"mean_reward", "reward_spread", "tied_groups", "length"}
    assert last["mean_reward"] > 3 * first["mean_reward"]
    scores = run.metrics["test"]
    assert scores["mean_reward"] > scores["mean_reward_before"] + 0.5
    assert "tied_groups" in capsys.readouterr().err
    assert run.evaluate(ROWS[:4], reward=vowels)["mean_reward"] == scores["mean_reward"]
    assert np.mean(vowels([one["text"] for one in run.predict(ROWS[:4])])) == scores["mean_reward"]
    assert "mean_reward" not in run.evaluate(ROWS[:4])
    page = snugfit.report(run.path).read_text()
    assert "reward_spread of each" in page and "Answers before and after" in page


@pytest.mark.parametrize("settings", [{}, {"lora": True, "beta": 0.5, "sample_temperature": 0.7}], ids=["plain", "kl"])
def test_a_resume_repeats_the_samples_and_no_split_changes_the_result(grpo, settings):
    settings = {"device": "cpu", "optimizer": "sgd", "lr": 0.3, "max_steps": 4, **settings}
    with pytest.raises(KeyError):
        grpo(callbacks=stop_at(2), **settings)
    with pytest.raises(snugfit.SettingsError, match="Give every --reward again"):
        grpo(resume=True, reward=None, **settings)
    run, whole = grpo(resume=True, **settings), grpo(out="whole", **settings)
    assert tiny.weights_of(run.path) == tiny.weights_of(whole.path)
    for changes in ({"micro_tokens": 40}, {"speedups": False}):
        other = tiny.log_of(grpo(out="other", overwrite=True, **settings, **changes).path)
        for line, expected in zip(other, tiny.log_of(whole.path), strict=True):
            assert (line["stats"], line["grad_norm"]) == (
                expected["stats"],
                pytest.approx(expected["grad_norm"], rel=1e-4),
            )


def test_a_model_with_no_padding_free_path_trains_too(grpo, tmp_path):
    model = tiny_architectures.save_model(tmp_path / "bloom", head_of("llama"), "bloom")
    assert all(line["grad_norm"] > 0 for line in tiny.log_of(grpo(model=model, max_steps=2).path))


def test_rewards_get_trls_arguments_and_are_weighted(grpo, tmp_path):
    seen = []

    async def noting(prompts, completions, completion_ids, answer, level, trainer_state, **others):
        seen.append((prompts[0], completions[0], completion_ids[0], answer[0], level[0], trainer_state.global_step))
        return [None if number % 2 else 1.0 for number in level]

    (tmp_path / "own.py").write_text(
        "def short(completions):\n    return [-len(one[0]['content']) for one in completions]\n"
    )
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    run = grpo(
        rows,
        reward=[noting, f"{tmp_path / 'own.py'}:short", "regex=.*"],
        reward_weights="0,2,0.5",
        max_steps=2,
        eval_size=0,
    )
    prompt, [completion], ids, answer, level, step = seen[-1]
    assert ({"prompt": prompt, "answer": answer, "level": level}, step) == (rows[level], 1)
    assert completion == {
        "role": "assistant",
        "content": tiny_language.tokenizer().decode(ids, skip_special_tokens=True).strip(),
    }
    stats = tiny.log_of(run.path)[0]["stats"]
    assert (stats["reward/noting"], stats["mean_reward"]) == (1, pytest.approx(2 * stats["reward/short"] + 0.5))
    assert tiny.record_of(run.path)["recipe"]["reward"] == ["noting()", "short()", "regex=.*"]


def test_a_reward_run_and_the_built_in_rewards_score_the_saved_model(grpo, train, base):
    judge = train(tiny_language.preferences(), "judge", model=base, task="reward", max_steps=2)
    run = grpo(reward=[judge.path, "exact", "json"], test=ROWS[:3], max_steps=1)
    pairs = [(row["prompt"], one["text"]) for row, one in zip(ROWS[:3], run.predict(ROWS[:3]), strict=True)]
    expected = np.mean([one["score"] for one in judge.predict(pairs)])
    for scores in (run.metrics["test"], run.evaluate(ROWS[:3])):
        assert (scores["mean_reward"], scores["reward_json"]) == (pytest.approx(expected, abs=1e-5), 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward": lambda completions: 1 / 0}, r"own_reward failed \(ZeroDivisionError"),
        ({"reward": lambda completions, missing: []}, "missing"),
        ({"reward": lambda completions: [1.0]}, "returned 1 values for 8 answers"),
        ({"reward": lambda completions: [math.nan] * len(completions)}, "returned nan for the answer"),
        ({"reward": "regex=("}, "not a regular expression"),
        ({"reward": "exact=result"}, "needs a column of right answers"),
        ({"reward": "./exakt"}, "is not FILE.py:FUNCTION"),
        ({"reward": None, "task": "grpo"}, "grpo learns from a reward"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 reward"),
        ({"beta": 0.1}, "Add --lora"),
    ],
)
def test_a_reward_that_cannot_work_is_named_before_training(grpo, tmp_path, settings, cause):
    with pytest.raises(snugfit.SettingsError, match=cause):
        grpo(**settings)
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_reward_that_fails_later_loses_nothing(grpo):
    def fragile(completions, trainer_state):
        return vowels(completions) if trainer_state.global_step < limit else [math.inf] * len(completions)

    limit = 2
    with pytest.raises(snugfit.SettingsError, match="fragile returned inf"):
        grpo(reward=fragile, device="cpu")
    limit, steps = 9, []
    run = grpo(reward=fragile, device="cpu", resume=True, callbacks=[steps.append])
    assert [step.step for step in steps] == [3]
    assert tiny.weights_of(run.path) == tiny.weights_of(grpo(out="whole", device="cpu").path)


def test_tied_groups_cost_no_pass_and_a_group_stays_together():
    groups = Groups(np.array([[1, 0, 0], [0.1, 0.1, 0.1], [math.nan, 2, 4], [math.nan, math.nan, 1]]))
    assert groups.is_tied.tolist() == [False, True, False, True]
    prompts = Tokens.of([[5] * 50] * 4)
    way = type("Way", (), {"model": None})
    rollouts = Rollouts(
        Policy(way, Cost(), 1.0), prompts, answered(prompts, [[7, 8]] * 12), groups.advantages(), np.ones(12)
    )
    assert rollouts.owners.tolist() == [0, 0, 0, 2, 2]
    cuts = [[part.tolist() for part in rollouts.cut(np.arange(5), limit)] for limit in (200, 100, 53)]
    assert cuts == [[[0, 1, 2, 3, 4]], [[0, 1, 2], [3, 4]], [[0, 1], [2], [3, 4]]]
    assert [own.tolist() for own in rollouts.share(np.arange(5), 3)] == [[0, 1, 2], [3, 4], []]


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        ("She pays $1,200.", "So 3 * 400 = 1200\n#### 1200", True),
        ("9-4", "4", True),
        ("It is -4", "4", False),
        ("\\boxed{7}, not 8", "7.0", True),
        ("<answer> paris.</answer>", "Paris", True),
        ("Maybe Paris", "Paris", False),
        ("", "0", False),
    ],
)
def test_an_exact_answer(text, reference, is_right):
    assert is_exact(text, reference) == is_right
