"""Any text in arguments, file names and output, whatever the locale."""

import io
import os
import sys


def use_utf8() -> None:
    """Call this first in a program that owns its process. Under an ASCII locale it starts the program again.

    There Python can neither read the argument 猫 nor open café.jpg, and its UTF-8 mode is chosen only at start-up.
    """
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, "PYTHONUTF8": "1"})
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal keeps its encoding, and escapes what that lacks
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
