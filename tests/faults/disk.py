"""A small file system of the test's own, which can really be filled."""

import contextlib
import errno
import os
import subprocess

from tests.support.postgres import own_folder


@contextlib.contextmanager
def small_disk(megabytes):
    with own_folder() as folder:
        words = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
        mounted = subprocess.run(words, capture_output=True, text=True)
        assert not mounted.returncode, (
            "The fault test fills a tmpfs of its own, so it needs Linux and the right to mount: "
            f"run it as root, or leave it out with --ignore tests/faults. {mounted.stderr}"
        )
        try:
            yield folder
        finally:
            # Lazily, since the last processes of a stopped PostgreSQL may still be leaving.
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(folder):
    """Takes every free block. What it yields takes those that have come free since."""
    ballast = folder / "ballast"

    def fill():
        size = 1 << 30
        while size:
            try:
                os.posix_fallocate(file.fileno(), ballast.stat().st_size, size)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                size //= 2

    try:
        with ballast.open("wb") as file:
            fill()
            yield fill
    finally:
        ballast.unlink()
