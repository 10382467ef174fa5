"""Convert MMAR (MMAR-meta.jsonl) into rows with R1-AQA's prompt. Every original column stays."""

from functools import partial

from common import exit_on_user_error
from questions import convert_file, paths_in_column, with_prompt

if __name__ == "__main__":
    with exit_on_user_error():
        convert_file(__doc__, with_prompt, partial(paths_in_column, "audio_path"))
