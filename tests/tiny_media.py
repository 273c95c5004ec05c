"""Tiny models for images and audio, and files that they can learn."""

import numpy as np
import soundfile
import torch
import transformers as hf
from PIL import Image
from tokenizers import pre_tokenizers

from snugfit.models.media import ctc_tokenizer

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
TONES = {"low": 300, "high": 2500}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
WAVES = _SIZES | {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_DROPS = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
IMAGE_CONFIGS = {
    "vit": _SIZES | _DROPS | {"image_size": 32, "patch_size": 8},
    "dinov2": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "patch_size": 8,
        "image_size": 48,
        "drop_path_rate": 0.3,
    },
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "drop_path_rate": 0.3},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def save_model(folder, kind, **changes):
    torch.manual_seed(0)
    make = (
        _whisper
        if kind == "whisper"
        else _idefics
        if kind == "idefics3"
        else _images
        if kind in IMAGE_CONFIGS
        else _waves
    )
    for part in make(kind, changes):
        part.save_pretrained(folder)
    return str(folder)


def _images(kind, changes):
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **IMAGE_CONFIGS[kind] | changes))
    return model, hf.ViTImageProcessor(size={"height": 32, "width": 32})


def _waves(kind, changes):
    """With `letters`, it has a CTC head for those."""
    letters, extractor = changes.pop("letters", None), hf.Wav2Vec2FeatureExtractor()
    config = hf.AutoConfig.for_model(kind, **WAVES | changes)
    if not letters:
        return hf.AutoModel.from_config(config), extractor
    tokenizer = ctc_tokenizer({sign: n for n, sign in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *letters])})
    config.vocab_size = len(tokenizer)
    return hf.AutoModelForCTC.from_config(config), hf.Wav2Vec2Processor(extractor, tokenizer)


def _bytes():
    return {sign: n for n, sign in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def _whisper(kind, changes):
    names = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer = hf.WhisperTokenizer(vocab=_bytes() | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in names]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    special = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": ids[names[0]]}
    sides = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 32))
    }
    settings = {
        "d_model": 16,
        "num_mel_bins": 16,
        "max_target_positions": 40,
        "begin_suppress_tokens": None,
        "dropout": 0.1,
    }
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=len(tokenizer), **sides | settings | special | changes)
    )
    model.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_length=40,
        **special,
    )
    return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=16), tokenizer)


def _idefics(kind, changes):
    tokenizer = hf.GPT2Tokenizer(vocab=_bytes() | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_tokens(
        [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)], special_tokens=True
    )
    tokenizer.add_tokens(["<|im_start|>", "<global-img>"], special_tokens=True)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    text = _SIZES | {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2, "pad_token_id": 256}
    config = hf.Idefics3Config(
        text_config=text | {"eos_token_id": 256, "bos_token_id": 256, "initializer_range": 0.2} | changes,
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=256,
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def image(colour, seed=0, size=(40, 30)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8))


def tone(name, seconds=0.5, rate=16_000, seed=0):
    times = np.arange(int(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * (TONES[name] + seed) * times)).astype(np.float32)


def images(folder, count=24, first=0):
    """Class folders, and their rows."""
    rows = []
    for n in range(first, first + count):
        colour = [*COLOURS][n % 3]
        (folder / colour).mkdir(parents=True, exist_ok=True)
        image(colour, n).save(path := folder / colour / f"{n}.png")
        rows.append({"image": str(path), "label": colour})
    return rows


def clips(folder, count=16):
    rows = []
    for n in range(count):
        name = [*TONES][n % 2]
        (folder / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(path := folder / name / f"{n}.wav", tone(name, 0.4 + 0.3 * (n % 5), seed=n), 16_000)
        rows.append({"audio": str(path), "label": name})
    return rows


def chats(folder, count=12):
    def turns(row):
        question = [{"type": "image", "image": row["image"]}, {"type": "text", "text": "Colour?"}]
        return [{"role": "user", "content": question}, {"role": "assistant", "content": row["label"]}]

    return [{"messages": turns(row)} for row in images(folder, count)]


JOBS = {
    "image-classification": "dinov2",
    "image-multi-label": "resnet",
    "image-regression": "vit",
    "audio-classification": "whisper",
    "audio-classification by wav2vec2": "wav2vec2",
    "speech-recognition": "whisper",
    "speech-recognition by wav2vec2": "wav2vec2",
    "image-chat": "idefics3",
}


def job(name, folder):
    """Its rows, and the settings that it needs."""
    files, settings = folder / "files", {"model": save_model(folder / "base", JOBS[name])}
    if name == "image-chat":
        return chats(files), settings
    if name.startswith("speech"):
        rows = [{"audio": row["audio"], "text": f"A {row['label']}."} for row in clips(files, 8)]
        return rows, settings | {"source_language": "en"}
    rows = clips(files) if name.startswith("audio") else images(files)
    labels = {
        "image-multi-label": lambda n, label: [label, "odd"][: 1 + n % 2],
        "image-regression": lambda n, label: n / 7,
    }
    return [
        row | {"label": labels.get(name, lambda n, label: label)(n, row["label"])} for n, row in enumerate(rows)
    ], settings
