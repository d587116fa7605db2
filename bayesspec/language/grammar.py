"""Load `grammar.lark`. Building its parse tables takes a tenth of a small run, so they are cached on disk."""

import os
from functools import cache
from pathlib import Path

from lark import Lark

from bayesspec.language.ast_builder import AstBuilder


@cache
def load_grammar() -> Lark:
    """Return the shared LALR parser, which builds AST nodes with `AstBuilder` as it reduces rules."""
    return Lark(
        Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=["statement", "value", "observation_model"],
        transformer=AstBuilder(),
        keep_all_tokens=True,
        cache=prepare_cache_path() or False,
    )


@cache
def get_terminal_names() -> dict[str, str]:
    """Return the grammar's terminal name for the text of each keyword and punctuation mark."""
    return {terminal.pattern.value: terminal.name for terminal in load_grammar().terminals}


def prepare_cache_path() -> str | None:
    """Create the cache directory and return the path for the parse tables, or None if no safe directory is available.

    The cache is a pickle, so its directory must belong to the current user and grant no permission to anyone else.
    """
    try:
        cache_root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        directory = Path(cache_root, "bayesspec", "grammar")
        if not directory.is_absolute():
            return None
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError, RuntimeError:
        return None
    is_private = not status.st_mode & 0o077 and status.st_uid == os.getuid()
    return str(directory / "tables") if is_private else None
