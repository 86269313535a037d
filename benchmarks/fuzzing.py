"""Coverage-guided fuzzing of the parsers. It needs atheris, and passes other flags to libFuzzer."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpuyard"]):
    from tests.support.parsers import PARSERS, TOKENS, furnished


def write_dictionary(path: Path) -> None:
    escaped = ("".join(f"\\x{byte:02x}" for byte in token.encode()) for token in TOKENS)
    path.write_text("".join(f'"{token}"\n' for token in escaped))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parser", choices=PARSERS)
    options.add_argument("folder", type=Path, help="for the inputs that it keeps, and any fault")
    options.add_argument("--seconds", type=int, default=60)
    arguments, others = options.parse_known_args()
    parser, kept = PARSERS[arguments.parser], arguments.folder / arguments.parser

    kept.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(parser.samples):
        (kept / f"sample-{number}").write_text(sample)
    write_dictionary(dictionary := arguments.folder / "dictionary")
    # libFuzzer exits with no clean-up, so the scratch files go where the user will remove them.
    scratch = furnished(Path(tempfile.mkdtemp(dir=arguments.folder)))
    flags = {
        "max_total_time": arguments.seconds,
        "timeout": 20,
        "seed": 1,
        "dict": dictionary,
        "artifact_prefix": f"{kept}-",
    }
    logging.disable()
    command = [sys.argv[0], str(kept), *(f"-{name}={it}" for name, it in flags.items()), *others]
    atheris.Setup(command, lambda data: parser.feed(data, scratch))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
