"""The `calibrant` command. Commands import the engine only once they run, so `--help` answers at once."""

import json
import os
import sys
import traceback

import typer

from calibrant.cli import check, diff, export, gc, inspect, plan, run, serve, trigger, verify
from calibrant.errors import CalibrantError, InputError, exit_code_of, explain, redact

INTERRUPTED = 130
COMMANDS = (
    run.run,
    check.check,
    plan.plan,
    serve.serve,
    trigger.trigger,
    inspect.inspect,
    diff.diff,
    export.export,
    verify.verify,
    gc.gc,
)

app = typer.Typer(
    help="Turns an FP32 ONNX model into an INT8 one that is measured to be accurate and fast.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in COMMANDS:
    app.command()(command)


def main(arguments: list[str] | None = None) -> int:
    """Runs a command and gives its exit code. Any failure becomes one message."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        code = app(arguments, prog_name="calibrant", standalone_mode=False) or 0
    except typer.TyperException as error:
        usage = InputError(f"{error.format_message().removesuffix('.')}. See `calibrant --help`.")
        return _fail(usage, as_json="--json" in arguments)
    except Exception as error:
        return _fail(error, as_json="--json" in arguments)
    if code == INTERRUPTED:
        return _fail(CalibrantError("Interrupted. Finished steps are kept."), as_json="--json" in arguments)
    return int(code)


def _fail(error: Exception, *, as_json: bool) -> int:
    if os.environ.get("CALIBRANT_DEBUG"):
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr)
    message = explain(error, quoting_data=True)
    print(f"Error: {message}", file=sys.stderr)
    if as_json:
        result = error.result if isinstance(error, CalibrantError) else None
        print(result.to_json() if result else json.dumps({"status": "error", "error": message}))
    return exit_code_of(error)
