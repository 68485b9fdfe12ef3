//! A tuning database and its export, as the first release wrote them. The files never change.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::run::run_in;

fn stored(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/stored", name].iter().collect()
}

fn entries(export: PathBuf) -> Vec<Value> {
    fs::read_to_string(export).unwrap().lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn names(folder: PathBuf) -> Vec<PathBuf> {
    let mut names = Vec::from_iter(folder.read_dir().unwrap().map(|file| file.unwrap().file_name().into()));
    names.sort();
    names
}

#[test]
fn the_database_loads() {
    let place = tempfile::tempdir().unwrap();
    let cache = stored("cache-1");
    let outcome = run_in(place.path(), "cache export all", &[("OXIDNN_CACHE_DIR", cache.to_str().unwrap())]);
    assert_eq!(outcome.status, 0, "{}", outcome.err);
    assert_eq!(entries(place.path().join("all")), entries(stored("export-1.jsonl")));
}

#[test]
fn the_export_loads_and_its_entries_are_looked_for_where_they_were() {
    let place = tempfile::tempdir().unwrap();
    fs::copy(stored("export-1.jsonl"), place.path().join("all")).unwrap();
    assert_eq!(run_in(place.path(), "cache import all", &[]).status, 0);
    assert_eq!(names(place.path().join("cache/tuning")), names(stored("cache-1/tuning")));
}

#[test]
fn a_pool_that_saves_indices_keeps_its_key() {
    let place = tempfile::tempdir().unwrap();
    fs::write(place.path().join("log"), "pool -W 1x2x6x6 -F 1 --save_indices 1").unwrap();
    assert_eq!(run_in(place.path(), "tune log", &[]).status, 0);
    let listed = run_in(place.path(), "cache list", &[]).out;
    assert!(listed.trim_end().ends_with("-F 0") && !listed.contains("save_indices"), "{listed}");
}

/// A problem's line is its key, so an entry would be lost if the problem came to be spelled in another way.
#[test]
fn problems_are_spelled_as_they_were() {
    let lines = |export| -> BTreeSet<_> {
        entries(export).iter().map(|entry| format!("MIOpenDriver {}\n", entry["problem"].as_str().unwrap())).collect()
    };
    let place = tempfile::tempdir().unwrap();
    let old = lines(stored("export-1.jsonl"));
    fs::write(place.path().join("log"), String::from_iter(old.clone())).unwrap();
    for command in ["tune log", "cache export all"] {
        let outcome = run_in(place.path(), command, &[]);
        assert_eq!(outcome.status, 0, "{}", outcome.err);
    }
    // Tuning the recurrent layer also stores its product of the input and the weights.
    let product = "MIOpenDriver conv -n 1 -c 4 -W 4 -k 16 -x 1 -q 0 -v 1 -j 1 --spatial_dim 1 \
        --in_layout NWC --fil_layout NWC --out_layout NWC -m conv -g 1 -F 1\n";
    let mut expected = old;
    expected.insert(product.into());
    assert_eq!(lines(place.path().join("all")), expected);
}
