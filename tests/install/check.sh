#!/usr/bin/env bash
# Installs a wheel, an sdist and a git URL of HEAD, each in a clean venv outside the checkout, and writes a report with
# each. The argument is the Python interpreter.
set -euo pipefail
project="$(git rev-parse --show-toplevel)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python="$1"

"$python" -m venv tools
tools/bin/pip install -q build
git clone -q "$project" source
tools/bin/python -m build -o dist source >/dev/null

for package in "$scratch"/dist/*.whl "$scratch"/dist/*.tar.gz "git+file://$scratch/source"; do
    echo "installing ${package##*/}"
    rm -rf venv work && mkdir work
    "$python" -m venv venv
    venv/bin/pip install -q "$package"
    ls venv/lib/*/site-packages/bayesspec/py.typed >/dev/null
    (cd work && ../venv/bin/bayesspec new ab-test >/dev/null && ../venv/bin/bayesspec run ab-test.yaml -o report.html)
    grep -q "<svg" work/report.html
done
