"""The files and commands of docs/plugins.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs" / "plugins.md").read_text("utf-8")
FILES = dict(re.findall(r"Save this as `(.+?)`[^\n]*\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def write_files(directory):
    for name, text in FILES.items():
        (directory / name).write_text(text, "utf-8")
    return directory
