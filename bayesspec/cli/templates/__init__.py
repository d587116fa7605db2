"""Starter specs. `NAME.yaml` opens with a comment that says what it is for, and may have sample data in `NAME.csv`."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from bayesspec.errors import SpecError, suggest_closest_name


@dataclass(frozen=True)
class SpecTemplate:
    """A starter spec with its sample data."""

    name: str
    file_contents: dict[str, bytes]
    """By file name, with the spec first."""

    @property
    def description(self) -> str:
        """The comment on the first line of the spec."""
        spec = next(iter(self.file_contents.values()))
        return spec.decode().splitlines()[0].removeprefix("# ")

    def write_files(self, directory: Path) -> list[Path]:
        """Write all files into `directory`, creating it if needed, and return their paths; on failure, write none."""
        paths = [directory / name for name in self.file_contents]
        if existing_path := next(filter(os.path.lexists, paths), None):
            fix = f"Move it, or name another directory: bayesspec new {self.name} DIRECTORY"
            raise SpecError(f"{existing_path} already exists, so nothing was written", fix=fix)
        try:
            with ExitStack() as rollback:
                if not os.path.lexists(directory):
                    directory.mkdir()
                    rollback.callback(directory.rmdir)
                for path in paths:
                    with path.open("xb") as file:
                        rollback.callback(path.unlink)
                        file.write(self.file_contents[path.name])
                rollback.pop_all()
        except OSError as error:
            cause = f"cannot write into {directory.absolute()}: {error.strerror}"
            raise SpecError(cause, fix="Name a directory that you can write to, or a new one inside it.") from error
        return paths


def load_templates() -> dict[str, SpecTemplate]:
    """Read the templates that ship with the package, and return them by name in alphabetical order."""
    resources = {resource.name: resource for resource in files(__name__).iterdir()}
    templates = {}
    for name in sorted(file_name.removesuffix(".yaml") for file_name in resources if file_name.endswith(".yaml")):
        file_names = [file_name for file_name in (f"{name}.yaml", f"{name}.csv") if file_name in resources]
        templates[name] = SpecTemplate(name, {file_name: resources[file_name].read_bytes() for file_name in file_names})
    return templates


def load_template(name: str) -> SpecTemplate:
    """Return the template called `name`, ignoring letter case and a `.yaml` suffix, or raise `SpecError`."""
    templates = load_templates()
    normalized_name = name.lower().removesuffix(".yaml")
    if normalized_name not in templates:
        fix = suggest_closest_name(normalized_name, templates, "templates")
        raise SpecError(f"there is no template `{name}`", fix=fix)
    return templates[normalized_name]
