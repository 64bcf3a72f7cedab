#!/usr/bin/env bash
# Compares src/backend/ascend/cann/{acl,hccl}.h with Huawei's headers in the torch-npu wheel, which
# it downloads into build/. The wheel has no operator's header, so no aclnn signature is checked.
set -euo pipefail
cd "$(dirname "$0")/../../.."

version=2.14.0
work=build/ascend-abi/$version
theirs=$work/torch_npu/include
ours=backend/ascend/cann

if [[ ! -f $work/descriptor_types.h ]]; then
  # The same wheel on every machine: only its headers are used.
  python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_x86_64 --dest "$work" "torch-npu==$version"
  python3 -m zipfile --extract "$work"/*.whl "$work/wheel"
  mkdir -p "$theirs"
  cp -r "$work"/wheel/torch_npu/include/{acl,third_party} "$theirs"
  rm -r "$work/wheel" "$work"/*.whl
  # The header that holds these types needs all of PyTorch.
  grep -Pzo 'typedef (struct acl\w+ acl\w+|[\w *]+\(\*_acl\w+\)[^;]+);\n' \
    "$theirs/third_party/op-plugin/op_plugin/utils/op_api_common_base.h" |
    tr -d '\0' >"$work/descriptor_types.h"
fi

compile() {
  "${CXX:-c++}" -std=c++20 -fsyntax-only -Werror=switch -Werror=missing-field-initializers \
    "$@" -I src -isystem "$theirs" -isystem "$work" tests/ascend/abi/declarations.cc
}

# The check must fail, for the given reason, once a header is edited with the sed script.
must_notice() {
  local header=$1 edit=$2 reason=$3 wrong=$work/wrong
  rm -rf "$wrong"
  mkdir -p "$wrong/$ours"
  sed -E "$edit" "src/$ours/$header" >"$wrong/$ours/$header"
  if compile -I "$wrong" 2>"$wrong/errors" || ! grep -Eq "$reason" "$wrong/errors"; then
    echo "The ABI check missed this edit of $header: $edit" >&2
    exit 1
  fi
}

compile
must_notice acl.h 's/(aclrtSetDevice\)\()int32_t/\1int64_t/' "a function's type differs"
must_notice acl.h 's/int64_t offset/int32_t offset/' "a function's type differs"
must_notice hccl.h 's/kBf16 = 11/kBf16 = 27/' 'static.assert'
must_notice hccl.h 's/4108/4096/' 'static.assert'
must_notice acl.h 's/kNd = 2/kNd = 2, kUncompared = 3/' 'kUncompared'
must_notice hccl.h '/^struct Library/,/^};/s/^};/int (*Uncompared)(); };/' 'Uncompared'
echo "The Ascend declarations match torch-npu $version, and six wrong ones were noticed."
