#!/usr/bin/env bash
# Builds a Python for 64-bit Arm in the folder $1, with this project's dependencies, for
# `make test-arm`. $1/usr/bin/python runs it under qemu. Needs Debian's apt and qemu-user-static,
# but not root: the packages are unpacked into the folder, and nothing is installed.
set -euo pipefail

qemu=$(command -v qemu-aarch64-static || command -v qemu-aarch64) || {
    echo "qemu for 64-bit Arm was not found. Run: sudo apt-get install qemu-user-static" >&2
    exit 2
}
root=$(realpath -m "$1")
host_python=$2
rm -rf "${root:?}/usr" "$root/site" "$root/apt"
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"

# The system's list of mirrors, with package lists and downloads of our own.
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=1
     -o APT::Sandbox::User="$(id -un)" -o Dir::State="$root/apt" -o Dir::State::status=/dev/null
     -o Dir::Cache="$root/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
rm -r "$root/apt"
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# `-0` makes this script `sys.executable`, so that child processes run under qemu too.
cat > "$root/usr/bin/python" <<SCRIPT
#!/bin/sh
export PYTHONPATH="$PWD:$root/site"
exec "$qemu" -cpu neoverse-n1 -L "$root" -0 "$root/usr/bin/python" "$root/usr/bin/python3" "\$@"
SCRIPT
chmod +x "$root/usr/bin/python"

version=$("$root/usr/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
"$host_python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    "$host_python" -m pip install --quiet --target "$root/site" --only-binary :all: \
        --python-version "$version" --platform manylinux_2_28_aarch64 \
        --platform manylinux2014_aarch64 --requirement /dev/stdin psutil pytest pytest-timeout
