"""Centre a composed model's encoder on a data set's clips, in place. It reads no label.

Whisper's outputs share a mean five times as large as what tells everyday sounds apart. Left in, it turns each update of
the projector into a shift of every clip alike.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from lightrft.config.data import DataConfig
from lightrft.config.model import ModelConfig
from lightrft.data.dataset import Dataset
from lightrft.models.families import load_family
from lightrft.models.policy import Policy
from lightrft.utils.console import reported


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that `lightrft compose` wrote")
    parser.add_argument("rows", help="the training rows")
    args = parser.parse_args()

    family = load_family(ModelConfig(path=str(args.model), device="cpu"))
    model, dataset = Policy(family).model, Dataset(args.rows, "rows", DataConfig(), family)
    one_row_each = {row["audio"]: index for index, row in enumerate(dataset.rows)}.values()
    items = (item for index in one_row_each for item in family.items(dataset.prompt(index)))
    mean = torch.cat([family.encode(model, item) for item in items]).mean(0)

    weights = load_file(file := args.model / "model.safetensors")
    weights["audio_tower.layer_norm.bias"] -= mean
    weights["multi_modal_projector.linear.bias"][:] = model.get_input_embeddings().weight.mean(0)  # the average word
    save_file(weights, scratch := file.with_suffix(".partial"), metadata={"format": "pt"})
    scratch.replace(file)


if __name__ == "__main__":
    with reported():
        main()
