"""`GRPOTrainer`: what a TRL script calls."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from snugfit.batching import ForwardOptions, Rows
from snugfit.compat.alignment.config import GRPOConfig
from snugfit.compat.alignment.trainer import AlignmentTrainer, CarriedStep, padded_batch, stock_vocabulary
from snugfit.compat.batches import Batch, length_of
from snugfit.compat.paths import inner_of
from snugfit.compat.sft import model as models
from snugfit.config import Generation
from snugfit.config.given import listed_rewards, reward_name
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, SettingsError, plural, shortened
from snugfit.generation.between_steps import generate
from snugfit.generation.search import Request
from snugfit.tasks.alignment.rewards import Rewards, Samples, call
from snugfit.tasks.alignment.rollouts import Groups, Policy, Reference, Rollouts, answered, without_adapters
from snugfit.tasks.alignment.scores import Rewarded
from snugfit.utils import rng as keys

log = logging.getLogger(__name__)


@dataclass
class _Numbered:
    """A dataset whose rows know their places."""

    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> tuple[int, dict[str, Any]]:
        return place, self.rows[place]


@dataclass
class _Repeating:
    """Each prompt so many `times` in a row, and only whole steps of so many `prompts`. With no seed, in order."""

    size: int
    prompts: int
    times: int
    seed: int | None
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size // self.prompts * self.prompts * self.times

    def __iter__(self) -> Iterator[int]:
        order = (
            np.arange(self.size)
            if self.seed is None
            else keys.permutation(self.size, self.seed, keys.SHUFFLE, self.epoch)
        )
        return iter(order.repeat(self.times)[: len(self)].tolist())


class GRPOTrainer(AlignmentTrainer):
    """Takes the arguments of trl.GRPOTrainer. As there, a batch's size counts answers, and not prompts."""

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: Any = None, train_dataset: Any = None,
        eval_dataset: Any = None, processing_class: Any = None, reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None, optimizers: tuple[Any, Any] | None = (None, None),
        quantization_config: Any = None, peft_config: Any = None, **others: Any,
    ) -> None:  # fmt: skip
        others |= {"reward_processing_classes": reward_processing_classes}
        model = self._open(GRPOConfig, model, args, processing_class, quantization_config, others)
        self._rewards = self._rewards_of(listed_rewards(reward_funcs))
        self.ref_model: Any = (
            copy.deepcopy(model).eval().requires_grad_(False) if self.args.beta and not peft_config else None
        )
        model = model if peft_config is None else models.adapted(model, peft_config, [])
        super().__init__(
            model, self.args, self._collate, train_dataset, eval_dataset, self.processing_class, callbacks=callbacks,
            optimizers=optimizers,
        )  # fmt: skip

    def _rewards_of(self, functions: Sequence[Any]) -> Rewards:
        weights = self.args.reward_weights or [1.0] * len(functions)
        if not functions or any(isinstance(one, torch.nn.Module) or not callable(one) for one in functions):
            raise SettingsError("reward_funcs must be functions. To use a reward model, call it from one.")
        if len(weights) != len(functions):
            raise SettingsError(f"reward_weights needs a number for each of {plural(len(functions), 'function')}.")
        more: dict[str, Any] = {
            "log_metric": lambda name, value: self._note({name: value}),
            "log_extra": lambda column, values: None,
        }
        names = [reward_name(function)[:-2] for function in functions]
        names = [f"{name}_{n}" if name in names[: n - 1] else name for n, name in enumerate(names, 1)]
        return Rewards(
            {name: partial(call, one, **more) for name, one in zip(names, functions, strict=True)}, np.array(weights)
        )

    def _get_dataloader(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if length_of(dataset) is None:
            raise SettingsError("GRPOTrainer does not support an IterableDataset. Give a Dataset, or a list.")
        return super()._get_dataloader(_Numbered(dataset), *arguments, **keywords)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args, size = self.args, len(self.train_dataset)
        prompts = args.per_device_train_batch_size * args.batches_a_step // args.num_generations
        if size < prompts:
            raise DataError(f"A step takes {prompts} prompts, and there are {size}. Give more, or a smaller batch.")
        return _Repeating(size, prompts, args.num_generations, self._data_seed if args.shuffle_dataset else None)

    def _prompt(self, row: dict[str, Any]) -> list[int]:
        if "prompt" not in row:
            raise DataError("GRPOTrainer needs rows with a 'prompt': a text, or a list of turns. Rename the column.")
        tokenizer, prompt = self.processing_class, row["prompt"]
        write = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
        return (tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else write(prompt))[
            -(self.args.max_prompt_length or 0) :
        ]

    def _collate(self, rows: list[tuple[int, dict[str, Any]]]) -> Batch:
        """For the memory plan, each prompt repeats as an answer of the greatest length."""
        prompts = [self._prompt(row) for _, row in rows]
        wholes = [np.resize(ids, len(ids) + self._most(ids)).tolist() for ids in prompts]
        batch = padded_batch(wholes, [*map(len, prompts)], self.processing_class.pad_token_id)
        return batch | {"places": torch.tensor([place for place, _ in rows])}

    def _most(self, prompt: Sequence[int]) -> int:
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        if len(prompt) >= positions:
            raise DataError(f"A prompt has {len(prompt):,} tokens, which fill the model. Give max_prompt_length.")
        return min(self.args.max_completion_length, positions - len(prompt))

    @property
    def _stops(self) -> list[int]:
        own = self.model.generation_config.eos_token_id
        return [self.processing_class.eos_token_id, *([own] if isinstance(own, int) else own or ())]

    def _sampled(
        self, step_runner: StepRunner, step: CarriedStep, rows: list[dict[str, Any]], seed: int
    ) -> tuple[Tokens, list[list[int]], Rewarded]:
        args, group, prompts = self.args, self.args.num_generations, [*map(self._prompt, rows)]
        how = Generation(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k or None, seed=seed)
        requests = [
            Request(ids, self._most(ids), group * place + member, self._stops, how)
            for place, ids in enumerate(prompts)
            for member in range(group)
        ]
        answers = generate(step_runner, step.vocabulary, self.machine.memory(step.path), requests, group)
        repeated = [row for row in rows for _ in range(group)]
        columns = [{name: value for name, value in row.items() if name != "prompt"} for row in repeated]
        texts = self.processing_class.batch_decode(answers, skip_special_tokens=True)
        samples = Samples([], [row["prompt"] for row in repeated], columns, texts, answers)
        return (
            Tokens.of(prompts),
            answers,
            self.machine.process_group.lead(lambda: self._rewards.rewarded(samples, self.state)),
        )

    def _stats_of(self, rewarded: Rewarded, answers: list[list[int]]) -> tuple[Groups, dict[str, float]]:
        assert rewarded.totals is not None
        groups = Groups(rewarded.totals.reshape(-1, self.args.num_generations))
        own = groups.stats(rewarded)
        stats = {
            f"rewards/{name}/mean": float(np.ma.masked_invalid(part).mean().real)
            for name, part in rewarded.parts.items()
        }
        stats |= {"reward": own["mean_reward"], "reward_std": float(np.nanstd(rewarded.totals, ddof=1))}
        stats |= {"frac_reward_zero_std": own["tied_groups"], "completions/mean_length": own["length"]}
        return groups, stats | {
            "completions/clipped_ratio": float(np.mean([ids[-1] not in self._stops for ids in answers]))
        }

    def _roll_out(self, step_runner: StepRunner, step: CarriedStep, rng_key: keys.RngKey) -> tuple[Objective, Rows]:
        args, rows = self.args, [self.train_dataset[place] for place in step.places[:: self.args.num_generations]]
        seed = int(keys.mix(rng_key.seed, keys.SAMPLING, rng_key.step)[0]) >> 11
        prompts, answers, rewarded = self._sampled(step_runner, step, rows, seed)
        groups, stats = self._stats_of(rewarded, answers)
        self._note(stats)
        if args.log_completions and not (rng_key.step + 1) % self.state.logging_steps:
            log.info(f"An answer with a reward of {groups.rewards[0, 0]:.3g}: {shortened(rewarded.texts[0], 500)!r}")
        is_kept = np.array([ids[-1] in self._stops or not args.mask_truncated_completions for ids in answers])
        totals = {"dapo": (rewarded.lengths @ is_kept).clip(1), "grpo": rewarded.lengths * len(answers)}
        scales = is_kept / totals.get(args.loss_type, args.max_completion_length * len(answers))
        way = replace(step.vocabulary, temperature=args.temperature)
        policy = Policy(way, step.cost, self.machine.memory(step.path).saved_by_sharing)
        if args.beta:
            policy = replace(
                policy, beta=args.beta, reference=self._frozen() if self.ref_model else without_adapters(way)
            )
        rollouts = Rollouts(policy, prompts, answered(prompts, answers), groups.advantages(args.scale_rewards), scales)
        return rollouts, rollouts.owners * args.num_generations

    def _frozen(self) -> Reference:
        way = replace(
            stock_vocabulary(inner_of(self.ref_model.to(self.model.device))), temperature=self.args.temperature
        )

        def losses(batch: Sequences, options: ForwardOptions) -> torch.Tensor:
            return way.losses(batch)[0]

        return losses

    def _scores(self, step_runner: StepRunner, step: CarriedStep, dataset: Any) -> dict[str, float]:
        """GRPO's own loss says nothing, so the reward, negated, stands in for it."""
        _, answers, rewarded = self._sampled(
            step_runner, step, [dataset[place][1] for place in step.places], self.args.seed
        )
        stats = self._stats_of(rewarded, answers)[1]
        return stats | {"loss": -stats["reward"]}
