"""Write rows that teach a model to say strings of three digits, in the voice of Piper's LJ Speech model.

Piper says each digit at a few speeds, and a clip joins three such takes. Each begins with one of Mimi's frames, so that
a take has nearly the same codes wherever it stands, and a small model can learn it from few clips. Each string has two
clips, because the model learns a few hundred by heart, and then ignores the order of the words.
"""

import argparse
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download

from lightrft import write_rows

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LENGTHS = (0.8, 1.0, 1.2)  # times the voice's own
CLIPS_OF_A_STRING = 2
RATE, FRAME = 24_000, 1920  # Mimi's


def takes_of_digits() -> dict[str, list[np.ndarray]]:
    """Say each digit at each speed, without Piper's noise, so that every run has the same clips."""
    try:
        from piper import PiperVoice, SynthesisConfig
    except ImportError:
        sys.exit("This example needs Piper: pip install piper-tts")
    weights, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    voice = PiperVoice.load(weights, config)

    def take(word: str, length: float) -> np.ndarray:
        settings = SynthesisConfig(length_scale=length, noise_scale=0, noise_w_scale=0, volume=0.5)
        [chunk] = voice.synthesize(f"{word}.", settings)
        samples = soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE)
        loud = np.flatnonzero(np.abs(samples) > 0.005)
        samples = samples[loud[0] : loud[-1]]
        return np.pad(samples, (0, -len(samples) % FRAME))

    return {word: [take(word, length) for length in LENGTHS] for word in DIGITS}


def main() -> None:
    """Write train.jsonl with its clips, and validation.jsonl and test.jsonl, whose strings are others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="A new folder.")
    parser.add_argument("--strings", type=int, default=600, help="To train on. Half as many more are held out.")
    arguments = parser.parse_args()
    out, count = arguments.out, arguments.strings
    if out.exists() or not 6 <= count <= 600:
        parser.error("Name a new folder, and from 6 to 600 strings.")
    takes, chance = takes_of_digits(), random.Random(0)
    strings = chance.sample(list(itertools.product(DIGITS, repeat=3)), 1000)
    (out / "clips").mkdir(parents=True)
    train = []
    for number, words in enumerate(strings[:count] * CLIPS_OF_A_STRING):
        clip = f"clips/{number}.wav"
        soundfile.write(out / clip, np.concatenate([chance.choice(takes[word]) for word in words]), RATE)
        train.append({"prompt": " ".join(words), "speech": clip})
    for name, held_out in (("validation", strings[600:][: count // 6]), ("test", strings[800:][: count // 3])):
        write_rows(out / f"{name}.jsonl", [{"prompt": " ".join(words)} for words in held_out])
    write_rows(out / "train.jsonl", train)


if __name__ == "__main__":
    main()
