"""Downloads the first of the demonstration models that the hub provides, and prints its id."""

import sys

from sluice import Error
from sluice.locate import locate_model

MODELS = (
    "Qwen/Qwen3.5-0.8B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "Qwen/Qwen3-0.6B",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def main() -> None:
    for model in MODELS:
        try:
            locate_model(model, {})
        except Error as error:
            print(f"skipped: {error}", file=sys.stderr)
        else:
            print(model)
            return
    sys.exit("No model could be downloaded. Name a checkpoint folder: make run MODEL=path")


if __name__ == "__main__":
    main()
