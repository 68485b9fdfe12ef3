#!/usr/bin/env bash
# Builds the libraries, and installs them with their headers, pkg-config file and CMake package. On Windows it needs Git's Bash.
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

# The shared library, as Cargo names it and as it is installed.
case $(uname -s) in
    Darwin) library=libMIOpen.dylib shared=lib/libMIOpen.1.dylib ;;
    MINGW* | MSYS*) library=MIOpen.dll shared=bin/MIOpen.dll ;;
    *) library=libMIOpen.so shared=lib/libMIOpen.so.1 ;;
esac
ls "$built/$library" > /dev/null

version=$(awk '/define MIOPEN_VERSION/ { print $3 }' "$crate/include/miopen/version.h" | paste -sd. -)
install -d "$prefix"/{include/miopen,lib/pkgconfig,lib/cmake/miopen,"${shared%/*}"}
install -m 644 "$crate"/include/miopen/*.h "$prefix/include/miopen"
install -m 755 "$built/$library" "$prefix/$shared"
case $library in
    *.dll) install -m 644 "$built/$library.lib" "$prefix/lib/MIOpen.lib" ;;
    *) ln -sf "${shared#*/}" "$prefix/lib/$library" ;;
esac
# The packages name the system libraries that the static one needs on Linux, and no others.
[ $library != libMIOpen.so ] || install -m 644 "$built/libMIOpen.a" "$prefix/lib"
sed "s|@SHARED@|$shared|" "$crate/package/miopen-config.cmake" > "$prefix/lib/cmake/miopen/miopen-config.cmake"
sed "s/@VERSION@/$version/" "$crate/package/miopen-config-version.cmake" > "$prefix/lib/cmake/miopen/miopen-config-version.cmake"
sed "s/@VERSION@/$version/" "$crate/package/miopen.pc" > "$prefix/lib/pkgconfig/miopen.pc"
echo "Installed MIOpen's interface $version in $prefix"
