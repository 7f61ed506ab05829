#!/usr/bin/env bash
# Fuzzes one target after another. Usage: run.sh BUILD_FOLDER SECONDS [TARGET]...
set -euo pipefail
here=$(dirname "$0") build=$1 seconds=$2
shift 2
[ $# -gt 0 ] || set -- "$here"/corpus/*
export UBSAN_OPTIONS=print_stacktrace=1

status=0
for target in "${@##*/}"; do
    mkdir -p "$build/corpus/$target" "$build/found"
    log=$build/$target.log
    if "$build/fuzz/fuzzer" --target="$target" -max_total_time="$seconds" -timeout=10 \
        -max_len=16384 -len_control=100 -malloc_limit_mb=512 -dict="$here/words.dict" \
        -artifact_prefix="$build/found/$target-" \
        "$build/corpus/$target" "$here/corpus/$target" >"$log" 2>&1; then
        echo "$target: $(tail -n 1 "$log")"
    else
        echo "$target: FAILED; the report is in $log, and the input in $build/found/"
        status=1
    fi
done
exit $status
