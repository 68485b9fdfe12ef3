//! Device code outside a back end must compile on every back end, so it may use no vendor's assembly or built-ins.

use std::fs;
use std::path::{Path, PathBuf};

/// The crates that supply `backend.cuh`.
const BACK_ENDS: [&str; 3] = ["oxidnn-cuda", "oxidnn-hip", "oxidnn-emulator"];

/// The reserved names that mean the same in CUDA and in HIP, at any warp width. The emulator has them all.
const PORTABLE: &[&str] = &[
    "__VA_ARGS__",
    "__align__",
    "__clz",
    "__ffs",
    "__float_as_int",
    "__float_as_uint",
    "__int_as_float",
    "__noinline__",
    "__popc",
    "__shared__",
    "__syncthreads",
    "__syncthreads_or",
    "__threadfence",
    "__uint_as_float",
    "__umulhi",
];

/// Each forbidden word of a source, with its line number.
fn vendor_words(source: &str) -> Vec<(usize, &str)> {
    let is_forbidden = |word: &&str| {
        ["asm", "warpSize", "TARGET_ARCH"].contains(word) || word.starts_with("__") && !PORTABLE.contains(word)
    };
    let mut found = Vec::new();
    for (index, line) in source.lines().enumerate() {
        let code = line.split_once("//").map_or(line, |(code, _)| code);
        let words = code.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        found.extend(words.filter(is_forbidden).map(|word| (index + 1, word)));
    }
    found
}

fn device_sources(folder: &Path) -> Vec<PathBuf> {
    let mut sources = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() && !BACK_ENDS.iter().any(|name| path.ends_with(name)) {
            sources.extend(device_sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            sources.push(path);
        }
    }
    sources
}

#[test]
fn only_back_ends_use_assembly_and_vendor_builtins() {
    let sample = "asm volatile(\"\"); // asm\n__syncthreads();\n#if __CUDA_ARCH__\n__builtin_amdgcn_s_barrier();";
    assert_eq!(vendor_words(sample), [(1, "asm"), (3, "__CUDA_ARCH__"), (4, "__builtin_amdgcn_s_barrier")]);

    let sources = device_sources(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    assert!(sources.iter().any(|path| path.ends_with("prelude.cuh")), "the search missed the device code");
    let mut findings = Vec::new();
    for path in sources {
        for (line, word) in vendor_words(&fs::read_to_string(&path).unwrap()) {
            findings.push(format!("{}:{line}: {word}", path.display()));
        }
    }
    assert!(findings.is_empty(), "wrap these in a function in a back end's header:\n{}", findings.join("\n"));
}
