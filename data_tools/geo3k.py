"""Convert Geo3K (`images`, `problem` with <image> markers, `answer`) into rows and picture files."""

import io
from pathlib import Path
from typing import Any

from common import exit_on_user_error
from PIL import Image
from splits import convert_splits

from lightrft import UserError

INSTRUCTION = " Reason step by step inside <think> </think>, then give the final answer in \\boxed{}."


def convert(row: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    """Convert one row and write its images. The markers stay: LightRFT puts each image where its marker is."""
    problem, images, paths = row["problem"], row["images"] or [], []
    if not problem or row["answer"] is None:
        raise UserError(f"Row {name} lacks its problem or its answer.")
    if problem.count("<image>") not in (0, len(images)):
        raise UserError(f"Row {name} has {problem.count('<image>')} <image> markers for {len(images)} images.")
    (folder / "images").mkdir(exist_ok=True)
    for number, image in enumerate(images):
        content: Any = image.get("bytes") if isinstance(image, dict) else image
        try:
            suffix = str(Image.open(io.BytesIO(content)).format).lower()
        except (OSError, TypeError):
            raise UserError(f"Row {name} has an image whose bytes are missing or cannot be decoded.") from None
        paths.append(f"images/{name}-{number}.{suffix}")
        (folder / paths[-1]).write_bytes(content)
    return {"id": name, "prompt": problem + INSTRUCTION, "image": paths, "answer": str(row["answer"])}


if __name__ == "__main__":
    with exit_on_user_error():
        convert_splits(__doc__, "hiyouga/geometry3k", ("images", "problem", "answer"), convert)
