"""Usage: checking_reader.py FOLDER TRUTH NAME...

Reads all the names at once, and prints one line for each: "right", "wrong" or the errno's name.
"""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def outcome(path, truth):
    try:
        data = path.read_bytes()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "right" if data == truth.read_bytes() else "wrong"


if __name__ == "__main__":
    folder, truth, *names = map(Path, sys.argv[1:])
    with ThreadPoolExecutor(len(names)) as pool:
        print(*pool.map(lambda name: outcome(folder / name, truth / name), names), sep="\n")
