#!/usr/bin/env bash
# Builds the libraries, and installs them with their headers, pkg-config file and CMake package.
#   install.sh PREFIX          builds the release profile
#   install.sh PREFIX FOLDER   takes the libraries that are already built there, such as target/debug
set -euo pipefail
prefix=${1:?"usage: install.sh PREFIX [FOLDER]"}
crate=$(cd "$(dirname "$0")" && pwd)
built=${2:-}
if [ -z "$built" ]; then
    target=${CARGO_TARGET_DIR:-$crate/../../target}
    cargo build --release --locked --manifest-path "$crate/Cargo.toml" --target-dir "$target"
    built=$target/release
fi
ls "$built/libMIOpen.so" "$built/libMIOpen.a" > /dev/null

version=$(awk '/define MIOPEN_VERSION/ { print $3 }' "$crate/include/miopen/version.h" | paste -sd.)
install -d "$prefix"/{include/miopen,lib/pkgconfig,lib/cmake/miopen}
install -m 644 "$crate"/include/miopen/*.h "$prefix/include/miopen"
install -m 755 "$built/libMIOpen.so" "$prefix/lib/libMIOpen.so.1"
install -m 644 "$built/libMIOpen.a" "$prefix/lib"
ln -sf libMIOpen.so.1 "$prefix/lib/libMIOpen.so"
install -m 644 "$crate/package/miopen-config.cmake" "$prefix/lib/cmake/miopen"
sed "s/@VERSION@/$version/" "$crate/package/miopen-config-version.cmake" > "$prefix/lib/cmake/miopen/miopen-config-version.cmake"
sed "s/@VERSION@/$version/" "$crate/package/miopen.pc" > "$prefix/lib/pkgconfig/miopen.pc"
echo "Installed MIOpen's interface $version in $prefix"
