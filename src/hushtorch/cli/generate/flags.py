"""The flags of `generate`."""

import argparse
from pathlib import Path

from hushtorch.cli.options import FlagGroup

PADDED_LENGTH = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s --model hf:OWNER/NAME --prompt "TEXT" [options]'

    add = FlagGroup(parser, "the model")
    text = "a Hugging Face model, as hf:OWNER/NAME or a folder"
    add.option("model", str, "MODEL", text, required=True)
    add.option("adapter", Path, "DIR", "LoRA weights that peft saved, which are shared")
    add.switch("share-weights", "hide the model's weights from the holders too")
    text = "use the weights that a worker of --cluster hosts, as hosted:WORKER/TAG"
    add.option("load", str, "SOURCE", text)

    add = FlagGroup(parser, "the text")
    text = "the text to go on from (may be repeated)"
    add.option("prompt", str, "TEXT", text, required=True, action="append")
    add.switch("chat", "put each prompt in the model's chat template, as a user's message")
    text = f"pad each prompt to N tokens (default: the longest, or with --cluster {PADDED_LENGTH})"
    add.option("prompt-tokens", int, "N", text)
    add.option("max-new-tokens", int, "N", "how many tokens to add", default=20)
    add.option(
        "temperature", float, "F", "sample at this temperature (default: the likeliest token)"
    )
    add.option("top-k", int, "N", "sample among the N likeliest tokens")

    add = FlagGroup(parser, "the encryption")
    add.option("cluster", Path, "FILE", "use the running holders and dealer that this TOML names")
    add.option("latency-ms", float, "F", "simulate this one-way delay on each link")
    add.option("bandwidth-mbps", float, "F", "simulate this many megabits a second on each link")
