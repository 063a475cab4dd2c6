#!/usr/bin/env bash
# Tests the C writer under AddressSanitizer and UBSan. Usage: tools/sanitize.sh PYTHON [PYTEST_ARG...]
# It works on a copy, since a sanitized extension cannot be loaded without the sanitizer.
set -euo pipefail
python=$(realpath --no-symlinks "$1"); shift
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
cp -r recorders tests tools trainer_hooks pyproject.toml "$copy"
cd "$copy"

export CC=gcc
# With the usual options first, since some warnings need them.
CFLAGS="-Werror" "$python" tools/build_extension.py --force
CFLAGS="-Werror -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all" \
    "$python" tools/build_extension.py --force

# Python frees little as it exits, so tests/c_writer checks for leaks instead. With `malloc` in
# place of Python's allocator, the sanitizer sees each object.
PYTHONPATH=$copy PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD=$(gcc -print-file-name=libasan.so) \
    "$python" -m pytest -q --capture=sys --writer=c -k "not no_series_of_calls and not meets_a_cap" "$@" \
    tests/c_writer tests/capture/test_{hot_path,record}.py \
    tests/faults/test_processes.py::test_threads_may_record_while_the_measurement_is_replaced
