"""The real models that the tests use if they are in the hub's cache. Run this to download them."""

import sys

from sluice import Error
from sluice.locate import locate_model

REAL_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]

if __name__ == "__main__":
    for model in REAL_MODELS:
        try:
            print(locate_model(model, {}))
        except Error as error:
            print(f"its tests will be skipped: {error}", file=sys.stderr)
