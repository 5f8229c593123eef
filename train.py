"""Train from a checkout: `python train.py algo=appo env=pong`. The same as `voltrl train`."""

import sys

from voltrl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
