"""Scripts in the shapes of transformers' examples, each under both Trainers with dropout off."""

import datasets
import numpy as np
import pytest
import torch
import transformers

from snugfit import compat
from tests import tiny, tiny_language
from tests.compat.test_compat import WORDS, trainer
from tests.compat.test_compat_examples import NO_DROPOUT, assert_same_history
from tests.compat.test_overrides import with_mixin

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SOUND = SIZES | {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5], "num_conv_pos_embeddings": 4}
SOUND |= {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "vocab_size": 6}
SOUND |= dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout", "layerdrop"], 0.0)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def both(build, rows, parts=None, mixin=None, **given):
    """Evaluations in the middle of an epoch, and after training, draw random numbers too."""
    given = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no", "do_eval": True} | given
    found = []
    for library in (compat, transformers):
        torch.manual_seed(0)
        library = with_mixin(mixin, library) if mixin else library
        found.append(one := trainer(library, build(), rows, {"processing_class": None} | (parts or {}), **given))
        one.train()
        one.evaluate()
    assert_same_history(*(one.state.log_history for one in found))
    return found


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def waves(count=24):
    generator = np.random.default_rng(0)
    return [generator.normal(size=size).astype(np.float32) for size in generator.integers(100, 300, count)]


def test_multiple_choice():
    texts = [row["text"] for row in tiny.rows(22)]
    rows = [{**WORDS(texts[at : at + 3]), "label": at % 3} for at in range(20)]
    parts = {"data_collator": transformers.DataCollatorForMultipleChoice(WORDS), "compute_metrics": accuracy}
    both(lambda: transformers.BertForMultipleChoice(tiny.config("bert", **NO_DROPOUT)), rows, parts)


def test_masked_words():
    letters = tiny_language.tokenizer("<s> $A </s>")
    parts = {"data_collator": transformers.DataCollatorForLanguageModeling(letters), "compute_metrics": accuracy}
    ours, _ = both(
        lambda: tiny_language.model("bert", **NO_DROPOUT), [letters(row["text"]) for row in tiny.rows(20)], parts
    )
    assert ours._chooser.paths[True].is_packed


def test_answers_that_a_subclass_picks_from_the_logits():
    class Picks:
        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
            output = self.evaluation_loop(self.get_eval_dataloader(), description="Evaluation", ignore_keys=ignore_keys)
            starts, ends = (logits[:, :3].argmax(1) for logits in output.predictions)
            self.log(
                metrics := {"eval_loss": output.metrics["eval_loss"], "eval_places": int((starts + 3 * ends).sum())}
            )
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    rows = [{**WORDS(row["text"]), "start_positions": 1, "end_positions": 2} for row in tiny.rows(20)]
    config = tiny.config("bert", **NO_DROPOUT)
    both(lambda: transformers.BertForQuestionAnswering(config), rows, {"processing_class": WORDS}, Picks)


@pytest.mark.parametrize("workers", [0, 1])
def test_images_that_a_transform_crops_at_random(workers):
    def crop(batch):
        left, top = int(torch.randint(4, ())), np.random.randint(4)
        return {
            "pixel_values": torch.tensor(batch["image"])[..., top : top + 8, left : left + 8],
            "labels": batch["kind"],
        }

    images = np.random.default_rng(0).random((20, 3, 12, 12)).tolist()
    rows = datasets.Dataset.from_dict({"image": images, "kind": [0, 1] * 10}).with_transform(crop)
    config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)
    given = {"remove_unused_columns": False, "dataloader_num_workers": workers}
    given |= {"eval_strategy": "no", "do_eval": False, "num_train_epochs": 2} if workers else {}
    if workers:  # The peer seeds NumPy only in training's workers.
        given["parts"] = {"eval_dataset": list(rows)}
    both(lambda: transformers.ViTForImageClassification(config), rows, **given)


def test_a_contrastive_loss_with_no_labels():
    towers = {"text_config": SIZES | {"vocab_size": 127, "bos_token_id": 0, "eos_token_id": 2}}
    config = transformers.CLIPConfig(**towers, vision_config=SIZES | {"image_size": 8, "patch_size": 4})
    rows = [{"input_ids": [0, 5 + at, 2], "pixel_values": torch.rand(3, 8, 8)} for at in range(20)]
    parts = {"data_collator": lambda some: transformers.default_data_collator(some) | {"return_loss": True}}
    ours, _ = both(lambda: transformers.CLIPModel(config), rows, parts)
    assert "eval_loss" in ours.state.log_history[-1]


def test_detection_with_a_dict_of_labels_for_each_image():
    def collate(some):
        return {
            "pixel_values": torch.stack([row["pixel_values"] for row in some]),
            "labels": [row["labels"] for row in some],
        }

    def boxes(found):
        assert [len(batch) for batch in found.label_ids] == [8, 8, 4]
        count = sum(len(image["boxes"]) for batch in found.label_ids for image in batch)
        return {"boxes": count, "mean_box": np.mean([batch[2].mean() for batch in found.predictions])}

    labels = [{"class_labels": torch.arange(1 + at % 2), "boxes": torch.rand(1 + at % 2, 4) / 2} for at in range(20)]
    rows = [{"pixel_values": torch.rand(3, 8, 8), "labels": transformers.BatchFeature(own)} for own in labels]
    config = transformers.YolosConfig(**SIZES, image_size=[8, 8], patch_size=4, num_detection_tokens=3)
    parts = {"data_collator": collate, "compute_metrics": boxes}
    both(lambda: transformers.YolosForObjectDetection(config), rows, parts, eval_do_concat_batches=False)


def test_audio_classification():
    rows = [{"input_values": wave, "label": at % 2} for at, wave in enumerate(waves())]
    parts = {"processing_class": transformers.Wav2Vec2FeatureExtractor(), "compute_metrics": accuracy}
    both(lambda: transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**SOUND)), rows, parts)


def test_ctc_grouped_by_length():
    features = transformers.Wav2Vec2FeatureExtractor()

    def collate(some):
        batch = features.pad([{"input_values": row["input_values"]} for row in some], return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["labels"] for row in some])}

    rows = datasets.Dataset.from_dict({"input_values": waves(), "labels": [[1, 2, -100], [3, 4, 5]] * 12})
    given = {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 3, "num_train_epochs": 1}
    parts = {"processing_class": features, "data_collator": collate}
    both(lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SOUND)), rows, parts, **given)


def test_whisper_writes_what_it_writes_under_the_peer():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=9, num_mel_bins=4, d_model=16, max_source_positions=5, max_target_positions=20, init_std=0.5,
        pad_token_id=0, bos_token_id=0, eos_token_id=0, decoder_start_token_id=1, begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()},
    )  # fmt: skip
    rows, written = [{"input_features": torch.rand(4, 10), "labels": [2 + at % 7, 3, 0]} for at in range(16)], []
    parts = {"compute_metrics": lambda found: written.append(found.predictions) or {"sum": found.predictions.sum()}}
    given = {"kind": "Seq2Seq", "predict_with_generate": True, "generation_max_length": 5}
    both(lambda: transformers.WhisperForConditionalGeneration(config), rows, parts, **given)
    assert written[-1].any()


def test_a_subclass_that_sets_how_to_generate_and_prepares_its_inputs():
    class Writes:
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs({**inputs, "input_ids": inputs["input_ids"] + 1})

        def written(self):
            self._gen_kwargs = {"max_length": 4, "num_beams": 2}
            return self.evaluation_loop(self.get_eval_dataloader(), description="Evaluation")

    letters, found = tiny_language.tokenizer("$A </s>"), []
    rows = [letters(row["prompt"], text_target=row["completion"]) for row in tiny_language.pairs(8)]
    for library in (compat, transformers):
        args = library.Seq2SeqTrainingArguments("out", predict_with_generate=True, use_cpu=True, disable_tqdm=True)
        own, collator = type("Own", (Writes, library.Seq2SeqTrainer), {}), transformers.DataCollatorForSeq2Seq(letters)
        found.append(own(tiny_language.model("flan-t5"), args, collator, None, rows, letters).written())
    assert np.array_equal(found[0].predictions, found[1].predictions)
    assert found[0].metrics["eval_loss"] == pytest.approx(found[1].metrics["eval_loss"], rel=1e-4)
