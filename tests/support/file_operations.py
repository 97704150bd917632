"""Does random things to the files under the given folders, then prints what they hold: SEED KINDS FOLDER..."""

import ctypes
import hashlib
import mmap
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

LIBC = ctypes.CDLL(None)
NAMES = ("a.pt", "large.pt", "notes, new: 1.csv", "out", "out/step-1", "out/step-1/a.pt", "out/large.bin", "link", "b")


def write(mode):
    def operation(path, _):
        with open(path, mode) as file:
            file.write(b"changed")

    return operation


def write_mapped(path, _):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 1) as memory:
        memory[0] = 33


def write_natively(path, _):
    descriptor = LIBC.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT, 0o644)
    LIBC.write(descriptor, b"native", 6)
    LIBC.close(descriptor)


PYTHON = [
    *map(write, ("wb", "ab", "r+b", "xb")),
    write_mapped,
    os.replace,
    os.rename,
    shutil.copy,
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.makedirs(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.chmod(path, 0o750),
    lambda path, _: os.utime(path, (0, 0)),
    lambda path, other: os.symlink(os.path.basename(other), path),
]
NATIVE = [
    write_natively,
    lambda path, _: LIBC.truncate(os.fsencode(path), ctypes.c_long(1)),
    lambda path, _: LIBC.unlink(os.fsencode(path)),
    lambda path, other: LIBC.rename(os.fsencode(path), os.fsencode(other)),
    lambda path, other: LIBC.link(os.fsencode(path), os.fsencode(other)),
    lambda path, _: subprocess.run(["sh", "-c", 'echo shell >> "$0" || rm -r "$0"', path], capture_output=True),
]


def populate(folder):
    """Two of the files are too large to be copied ahead of a rerun."""
    (folder / "out" / "step-1").mkdir(parents=True)
    for name in ("a.pt", "notes, new: 1.csv", "out/step-1/a.pt", "large.pt", "out/large.bin"):
        (folder / name).write_text(f"the user's {name}")
        if "large" in name:
            os.truncate(folder / name, 9 << 20)
    (folder / "link").symlink_to("out/step-1")


def describe(path):
    if path.is_file():
        with path.open("rb") as file:
            return path.stat().st_size, hashlib.sha1(file.read(99)).hexdigest()
    return sorted(os.listdir(path)) if path.is_dir() else None


def main(seed, kinds, *folders):
    chance = random.Random(int(seed))
    for _ in range(25 * len(folders)):
        operation = chance.choice(PYTHON + NATIVE * (kinds == "native"))
        paths = [os.path.join(chance.choice(folders), chance.choice(NAMES)) for _ in range(2)]
        try:
            operation(*paths)
        except (OSError, ValueError):
            print("failed", end=" ")
        else:
            print("done", end=" ")
    print([describe(Path(folder, name)) for folder in folders for name in NAMES])


if __name__ == "__main__":
    main(*sys.argv[1:])
