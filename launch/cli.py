"""The `vidlang` command. Results go to standard output, and progress and logs to standard error."""

import errno
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from datamodules.core.errors import StorageOutage, UserError, VidlangError
from launch import commands, exit_codes, sweeps
from launch.arguments import build_parser
from launch.mistakes import refuse_mistakes
from launch.processes.slurm_task import note_failure

_TAKES_RECIPE_KEYS = (
    *("train", "launch", "bench", "fetch", "vocabulary", "preview"),
    *("evaluate", "caption", "parameters", "initialise"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    _start_logging()
    try:
        rest, overrides = split_overrides(arguments)
        parsed = build_parser().parse_args(rest)
        options = parsed[parsed.command]
        for name, value in options.items():
            if isinstance(value, int) and not isinstance(value, bool):
                options[name] = int(value)  # The parser's own integer types are not plain data to YAML.
        if options.get("json") and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # Whatever the terminal's is, as JSON's standard asks.
        options.overrides, options.arguments = overrides, arguments
        if parsed.command in ("train", "launch"):
            sweeps.adapt_to_trial(options)
        refuse_mistakes(parsed.command, options)
        return getattr(commands, f"run_{parsed.command}")(options) or 0
    except VidlangError as error:
        if _is_first_rank() or not error.on_every_rank:
            print(f"vidlang: {error}", file=sys.stderr)
        if isinstance(error, StorageOutage):
            return note_failure(exit_codes.OUTAGE)
        return note_failure(exit_codes.MISTAKE if isinstance(error, UserError) else exit_codes.GAVE_UP)
    except BrokenPipeError:  # As after `| head`. Python would meet it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            note_failure(1)
            raise
        print(f"vidlang: {error}; make room or correct the permissions, then run the command again", file=sys.stderr)
        return note_failure(exit_codes.GAVE_UP)
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except Exception:
        note_failure(1)
        raise


def split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out each `--section.key VALUE`. Which keys exist depends on the recipe, which the parser has not seen."""
    if not arguments or arguments[0] not in _TAKES_RECIPE_KEYS:
        return arguments, {}
    rest: list[str] = []
    overrides: dict[str, str] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := re.fullmatch(r"--(\w+\.[^=\s]+)(?:=(.*))?", argument, re.DOTALL)):
            rest.append(argument)
            continue
        value = next(remaining, None) if match[2] is None else match[2]
        if value is None or (match[2] is None and value.startswith("--")):
            raise UserError(f"{argument} needs a value, as in `{argument} true` or `{argument} 4`")
        key = match[1]
        if key in overrides and key.startswith(("trainer.callbacks", "trainer.logger")):
            key += f"#{len(overrides)}"  # Each one counts, as it adds to a list or changes its last item.
        overrides.pop(key, None)  # The last one given also applies last.
        overrides[key] = value
    return rest, overrides


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _LevelPrefix(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _CurrentStandardError(logging.Handler):
    """Looks the stream up for each line, because a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_first_rank() or getattr(record, "from_any_rank", False):
            with suppress(OSError):  # A log that is closed or full must not end a job unsaved.
                print(self.format(record), file=sys.stderr, flush=True)


def _start_logging() -> None:
    handler = _CurrentStandardError()
    handler.setFormatter(_LevelPrefix())
    for name in ("vidlang", "datamodules"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
