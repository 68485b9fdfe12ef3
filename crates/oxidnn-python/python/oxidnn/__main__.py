"""The `oxidnn` command."""

import signal
import sys

from . import _native
from ._plans import load_nvrtc


def main() -> int:
    # Python would only act on an interrupt once the command is over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    load_nvrtc()
    return _native.command(["oxidnn", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
