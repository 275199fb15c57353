"""`python train.py ARGS` is `t2i train ARGS`."""

import sys

from datamodules.commands import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
