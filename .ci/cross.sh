# The scripts that build for other targets source this. They share one toolchain and one folder, and so their build
# scripts and procedural macros.
aarch64=aarch64-unknown-linux-gnu macos=aarch64-apple-darwin windows=x86_64-pc-windows-msvc
export CARGO_TARGET_DIR=$PWD/target/cross CARGO_INCREMENTAL=0

# Without rustup's copies of the targets, take conda-forge's Rust. It is the oldest version that we support.
toolchain=$PWD/target/cross-rust
if [ -d "$toolchain" ] || ! rustup target add $aarch64 $macos $windows 2> /dev/null; then
    if [ ! -d "$toolchain" ] && ! command -v micromamba > /dev/null; then
        echo "skipped: neither rustup nor micromamba can install the standard libraries of other targets"
        exit
    fi
    [ -d "$toolchain" ] ||
        micromamba create -y -q -p "$toolchain" -c conda-forge rust=1.94 rust-std-{$aarch64,$macos,$windows}
    export PATH="$toolchain/bin:$PATH"
fi

# Takes the programs that are needed, and then Debian's packages that have them.
need() {
    local program sudo
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    for program in $1; do
        if ! command -v "$program" > /dev/null; then
            $sudo apt-get update -qq
            $sudo apt-get install -y -qq --no-install-recommends "${@:2}" > /dev/null
        fi
    done
}
