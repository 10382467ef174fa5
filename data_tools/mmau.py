"""Convert MMAU (mmau-test-mini.json) into rows with R1-AQA's prompt. Every original column stays."""

from functools import partial

from questions import convert_file, places_in, with_prompt

from lightrft.utils.console import reported

if __name__ == "__main__":
    with reported():
        convert_file(__doc__, with_prompt, partial(places_in, "audio_id"))
