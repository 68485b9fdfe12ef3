//! Winograd's method runs only on request, whatever the tuning database holds.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::run::{replay, rows, run, run_in};

const CONV: &str = "conv -n 1 -c 32 -k 32 -H 16 -W 16 -p 1 -q 1 -F 1";
const FUSED: &str = "CBAInfer -n 1 -c 32 -k 32 -H 16 -W 16 -p 1 -q 1 -F 1";

fn label(row: &Value) -> String {
    assert_eq!(row["verified"], true);
    format!("{}:{}", row["solver"].as_str().unwrap(), row["config"].as_str().unwrap())
}

#[test]
fn a_flag_a_switch_or_the_solvers_name_opts_in() {
    let uses_winograd = |line: &str, own: &str, switches: &str| {
        let outcome = replay(format!("MIOpenDriver {line} {own}\n"), &format!("--json {switches}"));
        label(&rows(&outcome)[0]).contains("winograd")
    };
    for line in [CONV, FUSED] {
        assert!(!uses_winograd(line, "", ""));
        assert!(uses_winograd(line, "--winograd 1", ""));
        assert!(uses_winograd(line, "--winograd --prepack", ""));
        assert!(uses_winograd(line, "", "--winograd"));
        assert!(!uses_winograd(line, "--winograd 0", "--winograd"));
    }
    assert!(uses_winograd(CONV, "-S winograd_cpu", ""));
    assert!(uses_winograd(CONV, "-S 1022", ""));
    assert!(!uses_winograd(FUSED, "", "-S folded_cpu"));
    assert!(run(&format!("explain {CONV}")).out.contains("winograd_cpu declines: is opt-in"));
    assert!(!run(&format!("explain {CONV} --winograd")).out.contains("winograd_cpu declines"));
}

/// Makes `entry` the only one in the database.
fn store(place: &Path, entry: &Value) {
    fs::remove_dir_all(place.join("cache/tuning")).unwrap();
    let header = json!({"format": "oxidnn tuning", "version": 1, "entries": 1});
    fs::write(place.join("entry"), format!("{header}\n{entry}\n")).unwrap();
    assert_eq!(run_in(place, "cache import entry", &[]).status, 0);
}

/// In the first release's keys, no flag means that the method is allowed, and `--winograd 0` that it is not.
#[test]
fn entries_of_the_first_release_are_used() {
    for line in [CONV, FUSED] {
        let folder = tempfile::tempdir().unwrap();
        let place = folder.path();
        let run = |command: &str| run_in(place, command, &[]);
        let chosen = |switches: &str| label(&rows(&run(&format!("replay log --json {switches}")))[0]);
        fs::write(place.join("log"), format!("MIOpenDriver {line}\n")).unwrap();

        // The solutions that the estimates like least.
        let explained = run(&format!("explain {line} --winograd")).out;
        let last = |solver| explained.split_whitespace().rfind(|word| word.contains(solver)).unwrap();
        let winograd = last("winograd_cpu:");
        let direct = last("igemm_cpu:");
        assert_ne!(chosen(""), direct);

        assert_eq!(run("tune log --winograd").status, 0);
        assert_eq!(run("cache export all").status, 0);
        let export = fs::read_to_string(place.join("all")).unwrap();
        let mut entry: Value = serde_json::from_str(export.lines().nth(1).unwrap()).unwrap();
        let key = entry["problem"].as_str().unwrap().to_owned();

        entry["problem"] = json!(key.replace(" --winograd 1", ""));
        entry["ranking"] = json!([[winograd, 1.0], [direct, 2.0]]);
        store(place, &entry);
        for tune in ["", "--tune"] {
            assert_eq!(chosen(tune), direct);
            assert_eq!(chosen(&format!("--winograd {tune}")), winograd);
        }

        // An entry that never met the method does not keep it from those who allow it.
        entry["choices"] = json!("0");
        entry["ranking"] = json!([[direct, 2.0]]);
        store(place, &entry);
        assert!(chosen("--winograd").contains("winograd"));

        entry["problem"] = json!(key.replace("--winograd 1", "--winograd 0"));
        store(place, &entry);
        assert_eq!(chosen(""), direct);
    }
}
