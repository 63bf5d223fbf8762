"""The command's entry."""

import os
import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # until a command begins, there is nothing to undo
    from tfexport import cli

    cli.main()


if __name__ == "__main__":
    main()
