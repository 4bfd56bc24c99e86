#!/usr/bin/env bash
# Builds and installs the package in .venv-floors with the lowest version of each dependency, and
# runs tests that reach them all. The argument is the Python of the development environment.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-floors
python=$venv/bin/python
install() { $python -m pip install --quiet --no-warn-conflicts --constraint $venv/floors.txt "$@"; }

"$1" -m venv --clear --without-pip $venv
"$1" scripts/floors.py > $venv/floors.txt
# The development environment comes last on the path. So pip installs only the versions that differ
# from its, and not torch a second time.
"$1" -c "import pip, pathlib; print(pathlib.Path(pip.__file__).parents[1])" \
    > "$($python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/development.pth"

# An isolated build would take the newest build tools.
install scikit-build-core nanobind cmake
install --no-build-isolation ".[demo,train,privacy]"
$python -c "from hushtorch.ring import native; assert native.IS_BUILT, 'the C++ core did not build'"

tests=(
    # torch, NumPy, msgspec and cryptography, on real processes
    tests/runtime/test_cluster.py::test_a_training_step
    tests/runtime/test_link.py
    tests/ring/test_prg.py
    tests/deployment/test_identity.py::test_a_wrong_certificate_is_refused
    tests/deployment/test_identity.py::test_certs_makes_a_private_key_once
    tests/data/test_arrays.py
    tests/formats
    # Pillow, safetensors, matplotlib and dp-accounting
    tests/data/test_images.py
    tests/zoo/test_weights.py
    tests/zoo/test_quantized.py
    tests/federated/test_metrics.py
    tests/federated/test_private_rounds.py::test_epsilon_counts_every_part_that_leaves
    # pandas, its engines and formulaic
    tests/data/test_tables.py
    tests/tables/test_summaries.py
    tests/tables/test_glm.py::test_the_whole_result
    # tqdm and huggingface_hub
    tests/cli/test_progress.py
)
# The plugins of the development environment may need its newer packages.
$python -m pytest --quiet --disable-plugin-autoload -p xdist.plugin "${tests[@]}"
# scikit-learn
$python -m hushtorch demo --epochs 1 | grep "Test accuracy"
