#!/usr/bin/env bash
# Installs the wheel, the sdist, the last commit by its git URL, and the sdist with no compiler,
# outside the checkout, and runs the demo from each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m build --outdir "$work" "$checkout" > /dev/null
"$1" -m venv "$work/venv"
cd "$work"
venv/bin/pip install --quiet --constraint "$checkout/constraints.txt" torch

try() {
    echo "== $1"
    venv/bin/pip install --quiet --no-cache-dir "hushtorch[demo] @ $1"
    venv/bin/python -c "from hushtorch.ring import native; assert native.IS_BUILT is $2"
    venv/bin/hushtorch demo --epochs 1 | grep "Test accuracy"
    venv/bin/pip uninstall --quiet --yes hushtorch
}

try "file://$(ls "$work"/*.whl)" True
try "file://$(ls "$work"/*.tar.gz)" True
try "git+file://localhost$checkout" True # Older pips refuse a git URL with no host.
CXX=/no/compiler try "file://$(ls "$work"/*.tar.gz)" False
