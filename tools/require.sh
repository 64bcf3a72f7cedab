#!/usr/bin/env bash
# Usage: tools/require.sh TOOL...
# Installs the system packages of the tools that are missing. Where that takes rights which this
# user lacks, prints the line that installs them, and fails.
set -euo pipefail

python=${PYTHON:-python3}

has_header() {
  echo "#include <$1>" | "${CXX:-c++}" -x c++ -std=c++20 -E -
}

is_present() {
  case $1 in
    compiler) has_header span ;;
    googletest) has_header gtest/gtest.h && has_header gmock/gmock.h ;;
    python-headers)
      test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ;;
    python-venv) "$python" -c 'import ensurepip, venv' ;;
    aarch64-compiler) command -v aarch64-linux-gnu-g++ ;;
    clang-tidy) command -v run-clang-tidy ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

packages_of() {
  case $manager:$1 in
    apt-get:aarch64-compiler) echo g++-aarch64-linux-gnu ;;
    apt-get:compiler) echo g++ ;;
    apt-get:googletest) echo libgtest-dev libgmock-dev ;;
    apt-get:ip) echo iproute2 ;;
    apt-get:mpirun) echo openmpi-bin ;;
    apt-get:python-headers) echo python3-dev ;;
    apt-get:python-venv) echo python3-venv ;;
    apt-get:qemu-aarch64) echo qemu-user ;;
    dnf:compiler) echo gcc-c++ ;;
    dnf:googletest) echo gtest-devel gmock-devel ;;
    dnf:ip) echo iproute ;;
    dnf:mpirun) echo openmpi ;;
    dnf:python-headers) echo python3-devel ;;
    dnf:python-venv) echo python3 ;;
    dnf:clang-*) echo clang-tools-extra ;;
    *) echo "$1" ;;
  esac
}

find_missing() {
  missing=()
  for tool in "$@"; do
    is_present "$tool" || missing+=("$tool")
  done
}

find_missing "$@"
((${#missing[@]} > 0)) || exit 0

if command -v apt-get >/dev/null; then
  manager=apt-get
elif command -v dnf >/dev/null; then
  manager=dnf
else
  echo "Install these with your package manager, then try again: ${missing[*]}" >&2
  exit 1
fi

packages=()
for tool in "${missing[@]}"; do
  read -ra names <<<"$(packages_of "$tool")"
  packages+=("${names[@]}")
done

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo --non-interactive "${as_root[@]}")
if ! "${as_root[@]}" true 2>/dev/null; then
  echo "Missing: ${missing[*]}. Run this, then try again:" >&2
  echo "  sudo $manager install ${packages[*]}" >&2
  exit 1
fi

[[ $manager != apt-get ]] || "${as_root[@]}" apt-get update
"${as_root[@]}" "$manager" install -y "${packages[@]}"
find_missing "$@"
if ((${#missing[@]} > 0)); then
  echo "Still missing after installing ${packages[*]}: ${missing[*]}" >&2
  exit 1
fi
