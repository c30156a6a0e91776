"""The bytes or text of a file, gzipped or not, within the size limit."""

import gzip
import io
import json
import zlib
from contextlib import suppress
from pathlib import Path

from lissom.errors import UnreadableError, first_line

TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})
MAX_FILE_BYTES = 1_000_000_000
READ_ERRORS = (OSError, ValueError, EOFError, zlib.error)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix_of(path: Path) -> str:
    """The suffix that names the format: ".csv" for "a.CSV.gz"."""
    return (Path(path.stem) if is_gzipped(path) else path).suffix.lower()


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes; split it, or use Parquet"
        )


def read_bytes(path: Path) -> bytes:
    """The file's content, decompressed. Raises one of READ_ERRORS."""
    check_size(path.stat().st_size)
    if not is_gzipped(path):
        return path.read_bytes()
    with gzip.open(path) as file:
        # Seeking measures the content without holding it.
        check_size(file.seek(MAX_FILE_BYTES + 1))
        file.seek(0)
        return file.read()


def decoded(path: Path, encoding: str | None = None) -> str:
    """The file's text. Raises UnicodeError for another encoding, or else one of READ_ERRORS."""
    content = read_bytes(path)
    with suppress(UnicodeError):
        # A guess among code pages would be a silent misreading, so only Unicode is taken unasked.
        if "\0" not in (text := content.decode(encoding or json.detect_encoding(content))):
            return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
    raise UnicodeError(f"it is not {encoding or 'UTF-8 or UTF-16'} text")


def read_text(path: Path, encoding: str | None = None) -> str | UnreadableError:
    try:
        return decoded(path, encoding)
    except UnicodeError as error:
        return UnreadableError(
            f"{error}; name its encoding, such as --encoding cp1252 for Windows-1252 (Excel's plain CSV)"
        )
    except READ_ERRORS as error:
        return UnreadableError(first_line(error))
