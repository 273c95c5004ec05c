"""`Seq2SeqTrainer`: predictions that the model generates."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from snugfit.compat.batches import Batch, like
from snugfit.compat.trainer import Trainer

_USUAL_LENGTH = 20


class Seq2SeqTrainer(Trainer):
    # Subclasses set and read this.
    _gen_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def _use(self, model: Any) -> None:
        super()._use(model)
        if isinstance(config := getattr(self.args, "generation_config", None), str | Path):
            path = Path(config)
            config = GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (config,)))
        if config is not None:
            self.model.generation_config = copy.deepcopy(config)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **gen_kwargs: Any
    ) -> Any:
        with self._writing(gen_kwargs):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test", **gen_kwargs: Any
    ) -> Any:
        with self._writing(gen_kwargs):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextmanager
    def _writing(self, how: dict[str, Any]) -> Iterator[None]:
        before, self._gen_kwargs = self._gen_kwargs, self._with_arguments(how or self._gen_kwargs)
        try:
            yield
        finally:
            self._gen_kwargs = before

    def _with_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        how = {name: value for name, value in given.items() if value is not None}
        if "max_new_tokens" not in how and (length := getattr(self.args, "generation_max_length", None)):
            how.setdefault("max_length", length)
        if beams := getattr(self.args, "generation_num_beams", None):
            how.setdefault("num_beams", beams)
        return how

    def _writes(self, loss_only: bool) -> bool:
        return getattr(self.args, "predict_with_generate", False) and not loss_only

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:  # fmt: skip
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        with self._where_it_writes(loss_only):
            return super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)

    def _try_metrics(self) -> None:
        with self._where_it_writes(not (self.args.do_eval and self.compute_metrics)):
            super()._try_metrics()

    @contextmanager
    def _where_it_writes(self, loss_only: bool) -> Iterator[None]:
        if self.machine.device.kind != "xla" or not self._writes(loss_only):
            yield
            return
        with self.machine.working(), self.machine.on_host():
            self.machine.note("XLA would compile transformers' generate for each token, so generation runs on the CPU.")
            yield

    def predicts_as_usual(self, loss_only: bool) -> bool:
        return super().predicts_as_usual(loss_only) and not self._writes(loss_only)

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None, **gen_kwargs: Any
    ) -> Any:
        if not self._writes(prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        given, inputs = inputs, self._prepare_inputs(like(inputs, dict(inputs)))
        if model.config.is_encoder_decoder:
            inputs = _trimmed(inputs)
            given = given if self._overrides("_prepare_inputs") else inputs
        labels, how = inputs.get("labels"), self._with_arguments(gen_kwargs or self._gen_kwargs)
        answers = ("labels", *(("decoder_input_ids", "decoder_attention_mask") if labels is not None else ()))
        written = model.generate(**{name: value for name, value in inputs.items() if name not in answers}, **how)
        loss = None if labels is None else super().prediction_step(model, given, True)[0]
        return loss, self._widened(written), None if labels is None else self._widened(labels)

    def _widened(self, ids: Tensor) -> Tensor:
        config = self.model.generation_config
        width = max(config.max_length or _USUAL_LENGTH, (config.max_new_tokens or 0) + 1)
        return self._pad_tensors_to_max_len(ids, width) if ids.shape[1] < width else ids

    def _pad_tensors_to_max_len(self, tensor: Tensor, max_length: int) -> Tensor:
        fillers = [getattr(self.processing_class, name, None) for name in ("pad_token_id", "eos_token_id")]
        filler = next((one for one in [*fillers, self.model.generation_config.pad_token_id] if one is not None), 0)
        return functional.pad(tensor, (0, max_length - tensor.shape[1]), value=filler)


def _trimmed(inputs: Batch) -> Batch:
    """Without the columns that are padding in every row."""
    if (mask := inputs.get("attention_mask")) is None or mask.dim() != 2 or "input_ids" not in inputs:
        return inputs
    width = int((mask.ne(0).any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max())
    by_token = ("input_ids", "attention_mask", "token_type_ids", "global_attention_mask")
    return {name: value[:, :width] if name in by_token else value for name, value in inputs.items()}
