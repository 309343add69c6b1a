"""`precision-plugin report`."""

from pathlib import Path

from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.reporting.jsonl_writer import FILE_NAME
from precision_plugin.reporting.reader import read


def run(given: Path, output: Path | None) -> None:
    try:
        from precision_plugin.reporting.page import render
    except ModuleNotFoundError as error:
        raise PrecisionError(
            f"The report needs {error.name}: pip install 'precision-plugin[report]'"
        ) from error
    try:
        log = _find(given)
        output = output or log.with_name("report.html")
        if output.exists() and output.samefile(log):
            raise SettingsError(f"{output} is the log itself. Choose another --output.")
        page = render(read(log), title=log.resolve().parent.name)
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise SettingsError(str(error)) from error
    print(f"Wrote {output}")


def _find(given: Path) -> Path:
    if not given.is_dir():
        return given
    if (given / FILE_NAME).exists():
        return given / FILE_NAME
    found = list(given.rglob(FILE_NAME))
    if not found:
        raise SettingsError(f"There is no {FILE_NAME} in or below {given}. Train with log_dir set.")
    newest = max(found, key=lambda path: path.stat().st_mtime_ns)
    if len(found) > 1:
        print(f"Using the latest of {len(found)} runs: {newest.parent}")
    return newest
