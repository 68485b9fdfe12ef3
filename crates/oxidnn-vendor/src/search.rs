//! Where vendors' libraries are.

use std::env;
use std::path::{Path, PathBuf};

/// The path in an environment variable, unless it is unset or empty.
pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The folders for libraries in the toolkits that `variables` name, in conda's environment, and under `defaults`.
pub fn toolkit_folders(variables: &[&str], defaults: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let named = variables.iter().chain(&["CONDA_PREFIX"]).filter_map(|variable| path_in(variable));
    let folders: &[&str] = if cfg!(windows) { &["bin", "bin/x64", "Library/bin"] } else { &["lib64", "lib", "bin"] };
    named.chain(defaults).flat_map(|root| folders.iter().map(move |folder| root.join(folder))).collect()
}

/// Each of `folders` within each place where pip may have installed packages.
pub fn pip_folders(folders: &[&str]) -> Vec<PathBuf> {
    let mut prefixes = Vec::from_iter(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path_in));
    let path = env::var_os("PATH").unwrap_or_default();
    let programs = env::split_paths(&path).filter(|bin| bin.is_absolute());
    prefixes.extend(programs.filter_map(|bin| Some(bin.parent()?.into())));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));

    let mut found = Vec::new();
    for prefix in prefixes {
        let pythons = if cfg!(windows) { vec![prefix.join("Lib")] } else { entries(&prefix.join("lib"), "python3") };
        for python in pythons {
            for packages in ["site-packages", "dist-packages"] {
                found.extend(folders.iter().map(|folder| python.join(packages).join(folder)));
            }
        }
    }
    found
}

/// What a folder holds whose name starts with `prefix`, in descending order, which puts the newest version first.
pub fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let matching = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths = Vec::from_iter(matching.map(|entry| entry.path()));
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// The library that this process has loaded under one of these file names, or under a longer form of one.
#[cfg(not(windows))]
pub fn loaded(names: &[&str]) -> Option<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_wanted = |file: &str| names.iter().any(|name| file.starts_with(name));
    paths.find(|path| path.file_name().is_some_and(|file| is_wanted(&file.to_string_lossy()))).map(Path::to_owned)
}

/// The first of these libraries that this process has loaded. Opening it by that name gives the same one.
#[cfg(windows)]
pub fn loaded(names: &[&str]) -> Option<PathBuf> {
    let is_loaded = |name: &&&str| libloading::os::windows::Library::open_already_loaded(**name).is_ok();
    names.iter().find(is_loaded).map(PathBuf::from)
}
