//! The tuning database and the report.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{Outcome, rows, run_in};

/// A folder with a workload in it.
fn place() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log"), "2 MIOpenDriver conv -n 2 -c 24 -k 40 -H 9 -W 9 -y 2 -x 2 -F 1\n").unwrap();
    folder
}

fn run(place: &TempDir, line: &str) -> Outcome {
    run_in(place.path(), line, &[])
}

fn chosen(place: &TempDir) -> String {
    let row = &rows(&run(place, "replay log --json"))[0];
    assert_eq!(row["verified"], true);
    format!("{}:{}", row["solver"].as_str().unwrap(), row["config"].as_str().unwrap())
}

#[test]
fn results_travel_in_one_file_and_stale_or_damaged_ones_are_misses() {
    let tuned = place();
    let other = place();
    let default = chosen(&other);
    assert_eq!(run(&tuned, "tune log").status, 0);
    assert_eq!(run(&tuned, "cache export all").out, "exported 1 entries\n");
    let export = fs::read_to_string(tuned.path().join("all")).unwrap();
    let (header, entry) = export.split_once('\n').unwrap();
    let mut entry: Value = serde_json::from_str(entry).unwrap();
    assert_eq!(chosen(&tuned), entry["ranking"][0][0]);

    // A solution that the estimates would not choose, behind two that do not exist.
    let timed = entry["ranking"].as_array().unwrap().iter().map(|it| it[0].as_str().unwrap().to_owned());
    let unlikely = timed.rev().find(|label| *label != default).unwrap();
    entry["ranking"] = json!([["retired:1", 1.0], ["igemm_cpu:0x0", 2.0], [unlikely, 3.0]]);
    fs::write(other.path().join("all"), format!("{header}\r\n{entry}\r\n")).unwrap();
    assert_eq!(run(&other, "cache import all").out, "imported 1 entries\n");
    assert_eq!(chosen(&other), unlikely);
    assert!(run(&other, "cache list").out.contains("conv -n 2 -c 24"));

    for file in other.path().join("cache/tuning").read_dir().unwrap() {
        fs::write(file.unwrap().path(), "oxidnn tuning 1\n").unwrap();
    }
    assert_eq!(chosen(&other), default);
    assert!(run(&other, "cache").err.contains("1 damaged entries"));
    assert_eq!(run(&tuned, "cache clear").status, 0);
    assert!(run(&tuned, "cache").out.ends_with("0 tuned problems\n"));
}

#[test]
fn a_bad_export_adds_nothing() {
    let entry = r#"{"device":"d","problem":"p","workspace_limit":null,"choices":"0","ranking":[["a:b",1.5]]}"#;
    let header = |version, entries| {
        format!("{{\"format\":\"oxidnn tuning\",\"version\":{version},\"entries\":{entries}}}\n{entry}\n")
    };
    let place = place();
    let bad = [
        (header(1, 2), "the header's 2, got 1"),
        (header(1, 2) + "{", "line 3"),
        (header(9, 1), "version"),
        (entry.into(), "first line"),
    ];
    for (text, cause) in bad {
        fs::write(place.path().join("all"), text).unwrap();
        let outcome = run(&place, "cache import all");
        assert!(outcome.status == 2 && outcome.err.contains(cause), "{}", outcome.err);
        assert!(!place.path().join("cache").exists());
    }
    fs::write(place.path().join("all"), header(1, 1)).unwrap();
    assert_eq!(run(&place, "cache import all").status, 0);
}

#[test]
fn an_unwritable_cache_stops_only_the_commands_that_exist_to_fill_it() {
    let place = place();
    fs::write(place.path().join("cache"), "a file where the folder should be").unwrap();
    assert_eq!(run(&place, "replay log --tune").status, 0);
    let outcome = run(&place, "tune log");
    assert!(outcome.status == 1 && outcome.err.contains("the tuning database is not available"), "{}", outcome.err);
}

#[test]
fn the_report_shows_the_peer_and_keeps_text_as_text() {
    let place = place();
    fs::write(place.path().join("&lt"), "MIOpenDriver conv -n 1 -F 1\n['MIOpenDriver', 'conv', '-m', '<script>&']")
        .unwrap();
    fs::write(place.path().join("peer"), r#"{"file":"x/log","line":1,"device":"cpu","pass":"forward","time_us":5000}"#)
        .unwrap();
    assert_eq!(run(&place, "replay log &lt --report out.html --peer peer").status, 1);
    let page = fs::read_to_string(place.path().join("out.html")).unwrap();
    assert!(page.contains("The peer takes 10.000 ms") && page.contains("<circle") && page.contains("<h2>&amp;lt</h2>"));
    assert!(page.contains("GFLOP/s in fp32") && page.contains("GB/s from memory") && page.contains("class=\"roof\""));
    assert!(page.contains("got &lt;script&gt;&amp;") && !page.contains("<script"));
    assert!(run(&place, "replay log --report absent/out.html").err.contains("cannot write absent/out.html"));
}
