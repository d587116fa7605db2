"""Run the documentation's code blocks, and regenerate its transcripts.

A `text` block that opens with `$ ` is a transcript of `bayesspec` and `cat` commands. It quotes whole sections of each
command's output, known by their first word, with `…` for the rest. A block whose first line is a comment with a file's
name is saved under that name, for later blocks of its page.

`python tests/docs/pages.py [PAGE]...` rewrites the transcripts with the current output.
"""

import io
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from bayesspec.cli import run_command

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "specs" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME_PATTERN = re.compile(r"# ([\w-]+\.(?:yaml|bayes|py))\n")


def capture_command(*arguments):
    """Run the CLI with `arguments`, and return its exit status and its combined stdout and stderr."""
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with redirect_stdout(stream), redirect_stderr(stream):
        status = run_command([str(argument) for argument in arguments])
    return status, stream.buffer.getvalue().decode()


def _run_transcript_command(line):
    program, *arguments = shlex.split(line)
    assert program in ("bayesspec", "cat"), f"a transcript cannot run {program}"
    return Path(arguments[0]).read_text("utf-8") if program == "cat" else capture_command(*arguments)[1]


def _select_quoted_sections(output, quoted):
    """Return the sections of `output` whose first word starts a line of `quoted`, or all of them if none does."""
    quoted_headings = set(re.findall(r"^\S+", quoted, re.MULTILINE))
    sections = re.split(r"\n\n(?=\S)", output.rstrip("\n")) if output else []
    selected_sections = [section if section.split()[0] in quoted_headings else "…" for section in sections]
    text = "\n\n".join(sections if set(selected_sections) == {"…"} else selected_sections)
    return re.sub(r"(\n*^…$\n*)+", "\n…\n", text, flags=re.MULTILINE).strip("\n")


def _replay_transcript(text):
    lines = []
    for line, quoted in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        lines += [f"$ {line}", _select_quoted_sections(_run_transcript_command(line), quoted)]
    return "".join(f"{line}\n" for line in lines if line)


def _replay_block(block):
    language, text = block.groups()
    if language == "text" and text.startswith("$ "):
        return f"```text\n{_replay_transcript(text)}```"
    if language in ("yaml", "bayes", "python"):
        file_name_match = _FILE_NAME_PATTERN.match(text)
        path = Path(file_name_match[1] if file_name_match else f"block.{language}")
        path.write_text(text, "utf-8")
        if language == "python":
            exec(compile(text, path, "exec"), {"__name__": "__main__"})
        else:
            status, output = capture_command("run", path)
            assert status == 0 or (status == 1 and "require(" in text), f"{text}\n{output}"
    return block[0]


def replay_page(page, directory):
    """Run the blocks of `page` in order in the empty `directory`, and return its text with updated transcripts."""
    shutil.copytree(ROOT / "specs", directory / "specs")
    with chdir(directory):
        return CODE_BLOCK_PATTERN.sub(_replay_block, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in [Path(argument).resolve() for argument in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as directory:
            page.write_text(replay_page(page, Path(directory)), "utf-8")
