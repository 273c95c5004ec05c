"""Draw the example images, and have espeak-ng speak the example clips: python -m scripts.media_examples"""

import csv
import io
import json
import random
import subprocess
from pathlib import Path

import soundfile
import soxr
from PIL import Image, ImageDraw

EXAMPLES = Path(__file__).parents[1] / "src" / "snugfit" / "examples"
CORNERS = {"circle": 60, "square": 4, "triangle": 3}
COLOURS = ("red", "green", "blue", "orange")
COMMANDS = {
    "lights": ("Turn on the lights.", "Lights off, please."),
    "music": ("Play some music.", "Stop the song."),
    "timer": ("Set a timer.", "Cancel the alarm."),
}
VOICES = {"a": "en-us", "b": "en-gb+f3", "c": "en-gb-scotland", "d": "en-us+f4", "e": "en-029+m3"}
RATE = 8000


def draw_shapes(generator: random.Random) -> None:
    chats = []
    for shape, corners in CORNERS.items():
        (folder := EXAMPLES / "shapes" / shape).mkdir(parents=True, exist_ok=True)
        for number in range(1, 13):
            image, colour = Image.new("P", (64, 64), "white"), COLOURS[number % len(COLOURS)]
            circle = generator.uniform(26, 38), generator.uniform(26, 38), generator.uniform(14, 24)
            ImageDraw.Draw(image).regular_polygon(circle, corners, generator.uniform(-20, 20), colour)
            image.save(folder / f"{number:02}.png", optimize=True)
            question = [
                {"type": "image", "image": f"shapes/{shape}/{number:02}.png"},
                {"type": "text", "text": "What is this?"},
            ]
            answer = f"Shape: {shape}. Colour: {colour}."
            chats.append(
                {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
            )
    (EXAMPLES / "shape-chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats), encoding="utf-8")


def speak_commands() -> None:
    rows = []
    (folder := EXAMPLES / "commands").mkdir(exist_ok=True)
    for speaker, voice in VOICES.items():
        for intent, texts in COMMANDS.items():
            for number, text in enumerate(texts, 1):
                spoken = subprocess.run(["espeak-ng", "-v", voice, "--stdout", text], check=True, capture_output=True)
                samples, rate = soundfile.read(io.BytesIO(spoken.stdout))
                name = f"{intent}-{speaker}{number}.mp3"
                soundfile.write(folder / name, soxr.resample(samples, rate, RATE), RATE)
                rows.append((f"commands/{name}", intent, text, speaker))
    for name, column, place in (("commands.csv", "label", 1), ("transcripts.csv", "transcription", 2)):
        with (EXAMPLES / name).open("w", encoding="utf-8", newline="") as file:
            table = [("file_name", column, "speaker"), *((row[0], row[place], row[3]) for row in rows)]
            csv.writer(file, lineterminator="\n").writerows(table)


if __name__ == "__main__":
    draw_shapes(random.Random(0))
    speak_commands()
