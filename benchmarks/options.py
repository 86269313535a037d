"""The types of options that several benchmarks have."""

import argparse
from pathlib import Path


def folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a folder")
    return path
