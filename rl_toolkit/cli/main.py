"""The entry point: runs a command, and turns its outcome into text and an exit status."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout

from rl_toolkit.cli.output import Notices, report, say
from rl_toolkit.cli.parser import parse
from rl_toolkit.errors import InputError, ToolkitError, logger

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    notices = Notices()
    logger.addHandler(notices)
    # SIGTERM counts as Ctrl-C, also outside training: a sweep has workers to stop.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        parsed = parse(arguments)
        parsed.typed, parsed.started = arguments, notices.let_through
        # Last, so that `module:Env-v0` is found here, but nothing here shadows a library.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        from rl_toolkit.cli.commands import COMMANDS

        with redirect_stdout(sys.stderr):  # An environment's own prints must not spoil the result.
            text, data = COMMANDS[parsed.command](parsed)
        notices.let_through()
        report(text, data, parsed.json)
        return FAILED if data.get("failures") else DONE
    except KeyboardInterrupt as interrupt:
        say("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
        return INTERRUPTED
    except (ToolkitError, OSError) as error:
        if isinstance(error, OSError) and not _is_ours(error):
            traceback.print_exc()
        else:
            say("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except Exception:
        traceback.print_exc()
        return FAILED
    finally:
        logger.removeHandler(notices)
        signal.signal(signal.SIGTERM, on_terminate)


def _is_ours(error: OSError) -> bool:
    """Return whether writing our own files failed, as on a full disk, and not the user's code."""
    storage = os.path.join("rl_toolkit", "storage")
    return any(storage in frame.filename for frame in traceback.extract_tb(error.__traceback__))
