"""Train on a torch `Dataset` of your own: here, a folder of clips with a sub-folder for each label.

Usage: python custom_dataset.py CONFIG CLIPS_FOLDER [key=value ...]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

import lightrft

RATE = 16_000


class LabelledClips(Dataset[dict[str, Any]]):
    """Each item is a row. It must be the same whenever it is asked for, because rows are validated and reread."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*/*.wav"))
        self.labels = sorted({file.parent.name for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = self.files[index]
        waveform = lightrft.load_audio(file, RATE)[: 10 * RATE]  # [samples]
        waveform = 0.9 * waveform / max(np.abs(waveform).max(), 1e-4)  # any processing of your own
        return {
            "audio": {"array": waveform, "sampling_rate": RATE},
            "prompt": f"Which of these is it: {', '.join(self.labels)}?",
            "answer": file.parent.name,
        }


def main() -> None:
    """Train with the config's rewards on the folder's clips."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("clips", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    rows: Any = LabelledClips(args.clips)
    lightrft.train(lightrft.Config.load(args.config, args.overrides), rows)


if __name__ == "__main__":
    main()
