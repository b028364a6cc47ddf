"""`python -m torchact.hf MODEL`, which tries the patch on a model."""

import sys

from torchact.hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
