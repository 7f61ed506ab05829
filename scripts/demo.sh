#!/usr/bin/env bash
# Takes a small generated model through cast, split, reshard, merge and diff, and then builds
# and runs a C program on the library.
# Usage: demo.sh BUILD_FOLDER
set -euo pipefail
export LC_ALL=C
build=$(cd "$1" && pwd)
root=$(cd "$(dirname "$0")/.." && pwd)
PATH=$build:$PATH
rm -rf "$build/demo"
mkdir -p "$build/demo/model"
cd "$build/demo"

header='{"__metadata__":{"format":"pt"}' size=0
add_tensor() { # NAME ROWS [COLUMNS]
    local end=$((size + 4 * $2 * ${3:-1}))
    header+=",\"$1\":{\"dtype\":\"F32\",\"shape\":[$2${3:+,$3}],\"data_offsets\":[$size,$end]}"
    size=$end
}

write_model() {
    add_tensor model.embed_tokens.weight 1001 256
    for layer in 0 1 2 3; do
        add_tensor "model.layers.$layer.input_layernorm.weight" 256
        add_tensor "model.layers.$layer.mlp.up_proj.weight" 1024 256
        add_tensor "model.layers.$layer.mlp.down_proj.weight" 256 1024
    done
    header+='}'
    {
        printf '%b' "$(printf '\\x%02x' $((${#header} % 256)) $((${#header} / 256)) 0 0 0 0 0 0)"
        printf '%s' "$header"
        # Any four of these bytes make a float of a weight's usual size.
        head -c $size /dev/urandom | tr '\000-\377' '[\074*64][\075*64][\274*64][\275*64]'
    } >model/model.safetensors
    echo '{"torch_dtype": "float32"}' >model/config.json
}

write_layout() { # FILE MESH
    cat >"$1" <<END
{"mesh": $2,
 "tensors": [{"match": "*down_proj.weight", "split": [null, "tp"]},
             {"match": "*up_proj.weight", "split": ["tp"]},
             {"match": "*embed_tokens.weight", "split": ["tp"]}]}
END
}

step() {
    printf '\n$ %s\n' "$*"
    "$@"
}

write_model
write_layout tp4.json '{"tp": 4}'
write_layout dp2-tp3.json '{"dp": 2, "tp": 3}'
echo "A generated model and two layouts are in $PWD"

step retensor inspect model
step retensor convert model bf16 --dtype bf16
step retensor convert bf16 ranks4 --layout tp4.json
step retensor convert ranks4 ranks6 --layout dp2-tp3.json
step retensor inspect ranks6
step retensor verify ranks6
step retensor convert ranks6 merged
step retensor diff bf16 merged
step retensor diff model merged --rtol 0.004

step cc "$root/examples/train.c" -I"$root/include" -L"$build" -lretensor -o train
LD_LIBRARY_PATH=$build step ./train
