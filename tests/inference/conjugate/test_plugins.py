"""Plugins through the command line: the tutorial, the listing, and plugins that are broken or that collide."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from inference.conjugate.examples import BUILT_INS
from inference.conjugate.tutorial import FILES, PAGE, find_code_blocks, write_files

from bayesspec import plugin
from bayesspec.cli import run_command

PACKAGES = Path(__file__).parents[3] / "plugins"
RAYLEIGH = FILES["rayleigh.py"]
HOOK = "from bayesspec.plugin import *\n@hookimpl\ndef bayesspec_{}():\n    return {}\n"
COIN = "data y = 14\nprior p ~ Beta(1, 1)\nlikelihood y ~ Binomial(20, p)\n"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path))
    monkeypatch.delenv("BAYESSPEC_DEBUG", raising=False)
    return tmp_path


@pytest.fixture
def run_cli(capfd):
    def run_cli(line, **files):
        for name, text in files.items():
            Path(f"{name}.py").write_text(text, "utf-8")
        status = run_command(shlex.split(line))
        return status, *capfd.readouterr()

    return run_cli


def run_process(line, **options):
    program, *arguments = shlex.split(line)
    start = [sys.executable] if program == "python" else [sys.executable, "-m", program]
    return subprocess.run([*start, *arguments], capture_output=True, encoding="utf-8", **options)


def test_tutorial_commands_succeed():
    check, listing, answers = (run_process(line) for block in find_code_blocks("sh") for line in block.splitlines())
    assert (check.returncode, check.stdout, check.stderr) == (0, "", "")
    assert re.search(r"Families from rayleigh.py\n.*\n  gamma-Rayleigh +Gamma +Rayleigh\(rate=t\)", listing.stdout)
    assert answers.returncode == 0
    assert "gamma-Rayleigh" in answers.stdout


def test_tutorial_failure_matches_documented_output():
    Path("rayleigh.py").write_text(RAYLEIGH.replace("log(2 * row.y)", "log(row.y)"))
    shown = next(block for block in find_code_blocks("text") if "FamilyError" in block)
    assert re.sub(r"[\d.]+", "", shown) in re.sub(r"[\d.]+", "", run_process(find_code_blocks("sh")[0]).stderr)


def build_installed_environment(directory):
    """An environment in which the tutorial's project is installed, by the metadata that pip would write."""
    project = tomllib.loads(FILES["pyproject.toml"])["project"]
    metadata_directory = directory / "bayesspec_rayleigh-0.1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0.1.0\n")
    points = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["bayesspec"].items())
    (metadata_directory / "entry_points.txt").write_text(f"[bayesspec]\n{points}")
    return os.environ | {"PYTHONPATH": str(directory)}


def test_installed_plugin_is_loaded_and_named(directory):
    environment = build_installed_environment(directory)
    assert "Families from bayesspec-rayleigh" in run_process("bayesspec families", env=environment).stdout
    duplicate = run_process("bayesspec run wind.yaml --plugin rayleigh.py", env=environment)
    assert duplicate.returncode == 2
    assert "by bayesspec-rayleigh and by rayleigh.py" in duplicate.stderr
    Path("rayleigh.py").write_text("import a_missing_module")
    broken = run_process("bayesspec run wind.yaml", env=environment)
    assert broken.returncode == 2
    assert "bayesspec-rayleigh is broken" in broken.stderr


def test_families_command_lists_every_family(run_cli):
    status, out, _ = run_cli("families")
    assert status == 0
    assert all(f"  {name}  " in out for name in BUILT_INS)
    assert max(map(len, out.splitlines())) <= 80
    assert "bayesspec families --plugin" in run_cli("families --help")[1]


def test_tutorial_sink_writes_output(run_cli):
    Path("coin.bayes").write_text(COIN + "query chance = mean(p)")
    (sink_source,) = (block for block in find_code_blocks("python") if "def bayesspec_sinks" in block)
    assert run_cli("run coin.bayes --plugin sink.py -o out.methods", sink=sink_source)[0] == 0
    assert Path("out.methods").read_text() == "chance\texact\n"


def test_provisional_hooks_register(run_cli):
    query = HOOK.format(
        "queries", "[Query('chance', lambda c, s: s.compilation_context.queries['P'].prepare(c, s), is_value=True)]"
    )
    engine = "from bayesspec.inference.exact import EXACT_ENGINE\n" + HOOK.format(
        "engines", "[Engine('own', EXACT_ENGINE.objection, EXACT_ENGINE.fit)]"
    )
    Path("coin.bayes").write_text(COIN + "query q = chance(p > 0.5) - P(p > 0.5)")
    line = "run coin.bayes --plugin query.py --plugin engine.py --engine own --sink json"
    status, out, _ = run_cli(line, query=query, engine=engine)
    assert status == 0
    assert json.loads(out)["results"]["q"]["rows"][0]["value"] == 0


BROKEN = {
    "syntax": ("def f(:", "SyntaxError"),
    "import": ("import a_missing_module", "a_missing_module"),
    "exit": ("raise SystemExit(0)", "SystemExit"),
    "no hook": ("x = 1", "@hookimpl"),
    "misspelt hook": (HOOK.format("familes", "[]"), "bayesspec_familes"),
    "hook raises": (HOOK.format("families", "1 / 0"), "ZeroDivisionError"),
    "hook gives nothing": (HOOK.format("families", "None"), "None"),
    "class for instance": (RAYLEIGH.replace("[GammaRayleigh()]", "[GammaRayleigh]"), "instance of `Family`"),
    "instance for class": (RAYLEIGH.replace("[Rayleigh]", "[Rayleigh(1)]"), "subclass of `Distribution`"),
    "no update": (RAYLEIGH.replace("def update", "def updat"), "update"),
    "no name": (RAYLEIGH.replace('name = "gamma-Rayleigh"', ""), "name"),
    "no prior": (RAYLEIGH.replace("prior, likelihood", "priour, likelihood"), "`prior`"),
    "wrong link": (RAYLEIGH.replace('name = "gamma-Rayleigh"', 'name, link = "x", "log"'), "`link`"),
    "wrong slot": (RAYLEIGH.replace('Rayleigh, "rate"', 'Rayleigh, "scale"'), "no parameter `scale`"),
}


@pytest.mark.parametrize("line", ["run wind.yaml", "families"])
@pytest.mark.parametrize(("text", "cause"), BROKEN.values(), ids=BROKEN)
def test_broken_plugin_is_named_in_error(run_cli, line, text, cause):
    status, out, err = run_cli(f"{line} --plugin bad.py", bad=text)
    assert (status, out) == (2, "")
    assert "bad.py is broken" in err
    assert cause in err


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("+ s.squares", "+ s.squres", "squres"),
        ("total(row.y**2)", "row.y**2", "aggregate"),
        ("total(row.y**2)", "total(row.speed**2)", "speed"),
        ("log(2 * row.y)", "np.log(2 * row.y)", "Term"),
    ],
)
def test_plugin_runtime_failure_is_named_in_error(run_cli, right, wrong, cause):
    status, out, err = run_cli("run wind.yaml --plugin bad.py", bad=RAYLEIGH.replace(right, wrong))
    assert (status in (2, 3), out) == (True, "")
    assert "bad.py" in err or "gamma-Rayleigh" in err
    assert cause in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RAYLEIGH, "`Rayleigh` is registered twice: by rayleigh.py and by other.py"),
        (RAYLEIGH.replace("Rayleigh", "Weibull"), "`Weibull` is registered twice: by bayesspec itself and by other.py"),
        (HOOK.format("sinks", "[Sink('json', (), str)]"), "`json` is registered twice"),
    ],
)
def test_duplicate_registration_is_rejected(run_cli, text, message):
    status, _, err = run_cli("run wind.yaml --plugin rayleigh.py --plugin other.py", other=text)
    assert status == 2
    assert message in err


def test_missing_plugin_and_plugin_in_spec_are_rejected(run_cli):
    assert run_cli("families --plugin absent.py")[0] == 2
    Path("wind.yaml").write_text("plugins: [rayleigh.py]\n" + FILES["wind.yaml"])
    assert run_cli("run wind.yaml")[0] == 2


def test_plugin_packages_import_only_public_interface():
    sources = [path for path in PACKAGES.glob("*/**/*.py") if "tests" not in path.relative_to(PACKAGES).parts]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "bayesspec"]
    assert {node.module for node in imports} == {"bayesspec.plugin"}


def test_plugins_page_names_public_interface():
    for_annotations = {"Row", "Statistics", "Aggregate", "Term", "Result", "QueryScope", "Question", "Settings", "Span"}
    for_sql_sources = {"Column", "Kind", "as_arrays"}
    unnamed = {name for name in plugin.__all__ if not re.search(rf"\b{name}\b", PAGE)}
    assert unnamed <= for_annotations | for_sql_sources
