"""Reading of small user-edited text files, such as cards."""

from pathlib import Path

from kallen.utils.errors import InputError


def read_text_file(path: Path, kind: str, max_characters: int, hint: str = "Check its path.") -> str:
    """Return the UTF-8 text at `path`, without a byte order mark or no-break spaces.

    Error messages call the file a `kind`, and end with `hint` if it cannot be read.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_characters + 1)
    except (OSError, ValueError) as error:
        if isinstance(error, UnicodeDecodeError):
            raise InputError(f"the {kind} '{path}' is not UTF-8 text: save it with that encoding") from None
        raise InputError(f"cannot read the {kind} '{path}': {getattr(error, 'strerror', error)}. {hint}") from None
    if len(text) > max_characters:
        raise InputError(f"the {kind} '{path}' has over {max_characters:,} characters: check that it is a {kind}")
    # Text copied from a web page contains no-break spaces.
    return text.replace("\N{NO-BREAK SPACE}", " ")
