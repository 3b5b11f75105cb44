"""Copy the test pairs whose ground truth is not also in the training split, byte for byte.

python experiments/unseen.py SRD OUTPUT
"""

import sys
from pathlib import Path

from runs import copy_files

from candle_cli.data.dataset import find_data_set
from candle_cli.storage.hashing import file_hash


def main(data, output):
    splits = find_data_set(data).splits
    seen = {file_hash(pair.gt) for pair in splits["train"]}
    unseen = [pair for pair in splits["test"] if file_hash(pair.gt) not in seen]
    copy_files((pair.input for pair in unseen), output / "input")
    copy_files((pair.gt for pair in unseen), output / "gt")
    print(f"{len(unseen)} of {len(splits['test'])} test pairs have an unseen ground truth")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
