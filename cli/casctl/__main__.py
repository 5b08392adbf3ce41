"""Where the `casctl` program starts."""

import signal
import sys


def main() -> None:
    try:
        from casctl import app  # here, so that a Ctrl-C during the imports leaves no traceback

        app.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
