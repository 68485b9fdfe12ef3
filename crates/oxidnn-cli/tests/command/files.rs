//! No command destroys a file that it did not make, or replaces a good one with a failed run's.

use std::fs;

use tempfile::TempDir;

use crate::run::{Outcome, run_in};

const LAYER: &str = "conv -n 1 -c 2 -k 2 -H 4 -W 4 -F 1";

/// A folder with these files in it.
fn place(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn run(place: &TempDir, line: &str) -> Outcome {
    run_in(place.path(), line, &[])
}

fn read(place: &TempDir, name: &str) -> Vec<u8> {
    fs::read(place.path().join(name)).unwrap()
}

/// Runs a line that must fail, name its cause, and leave the file as it was.
fn assert_keeps(place: &TempDir, name: &str, line: &str, cause: &str) {
    let before = read(place, name);
    let outcome = run(place, line);
    assert!(outcome.status != 0 && outcome.err.contains(cause), "{line}: {}", outcome.err);
    assert!(read(place, name) == before, "{line} changed {name}");
}

#[test]
fn clearing_the_cache_keeps_the_users_files() {
    let theirs = ["cache/kernels/mine.cu", "cache/kernels/sm_90a/mine.cubin", "cache/tuning/notes.md"];
    let place = place(&[("log", LAYER), (theirs[0], "mine"), (theirs[1], "mine"), (theirs[2], "mine")]);
    assert_eq!(run(&place, "tune log").status, 0);
    let info = run(&place, "cache");
    assert!(info.out.ends_with("0 compiled kernels, 0.0 MB\n1 tuned problems\n") && info.err.is_empty());
    assert_eq!(run(&place, "cache clear").status, 0);
    assert!(theirs.iter().all(|name| read(&place, name) == b"mine"));
    assert_eq!(place.path().join("cache/tuning").read_dir().unwrap().count(), 1);
}

#[test]
fn an_export_replaces_only_an_export_and_only_with_a_good_one() {
    let place = place(&[("log", LAYER), ("more", "activ -n 1"), ("all", "")]);
    assert_keeps(&place, "all", "cache export all", "does not exist");
    for line in ["tune log", "cache export all", "tune more", "cache export all"] {
        assert_eq!(run(&place, line).status, 0, "{line}");
    }
    assert_keeps(&place, "log", "cache export log", "log exists and is not a tuning export");

    let entry = place.path().join("cache/tuning").read_dir().unwrap().next().unwrap().unwrap();
    fs::write(entry.path(), "oxidnn tuning 1\n").unwrap();
    assert_keeps(&place, "all", "cache export all", "damaged or unreadable");
    assert_eq!(run(&place, "cache clear").status, 0);
    assert_keeps(&place, "all", "cache export all", "holds no tuning results");

    let export = format!("\u{feff}{}", String::from_utf8(read(&place, "all")).unwrap());
    let utf16 = Vec::from_iter(export.encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(place.path().join("wide"), &utf16).unwrap();
    assert_eq!(run(&place, "cache import wide").out, "imported 3 entries\n");
    fs::write(place.path().join("wide"), &utf16[2..]).unwrap();
    assert_keeps(&place, "wide", "cache import wide", "wide does not decode");
}

#[test]
fn a_report_replaces_only_the_report_of_a_run_that_was_no_better() {
    let mixed = format!("{LAYER}\nconv -u 0");
    let place = place(&[("a.log", LAYER), ("b.log", "activ -n 1"), ("mixed", &mixed), ("none", "no commands")]);
    assert_keeps(&place, "a.log", "replay --report a.log b.log", "a.log exists and is not a report");
    assert_eq!(run(&place, "replay mixed --report out.html").status, 1);
    for line in ["replay a.log --report out.html", "replay b.log --report out.html"] {
        assert_eq!(run(&place, line).status, 0, "{line}");
    }
    assert!(String::from_utf8(read(&place, "out.html")).unwrap().contains("<h2>b.log"));
    assert_keeps(&place, "out.html", "replay out.html --report ./out.html", "both an input and the report");
    assert_keeps(&place, "out.html", "replay none --report out.html", "has no line with a command");
    assert_keeps(&place, "out.html", "replay mixed --report out.html", "this report is in out.incomplete.html");
    assert!(String::from_utf8(read(&place, "out.incomplete.html")).unwrap().contains("1 failed"));
}

#[test]
fn dumps_replace_only_our_own_dumps() {
    let place = place(&[("dump_wei.bin", "from MIOpenDriver")]);
    assert_keeps(&place, "dump_wei.bin", &format!("{LAYER} -o 1"), "is not a dump that oxidnn wrote");
    assert_eq!(place.path().read_dir().unwrap().count(), 1);

    fs::remove_file(place.path().join("dump_wei.bin")).unwrap();
    for flags in ["-y 2", "-y 1 -x 1", "-y 1 -x 1 -d dump_in.bin"] {
        assert_eq!(run(&place, &format!("{LAYER} -o 1 {flags}")).status, 0, "{flags}");
    }
    assert_eq!(read(&place, "dump_wei.bin").len(), 16);
    let chained = format!("{LAYER} -o 1 -d dump_fwd_out_gpu.bin");
    assert_keeps(&place, "dump_fwd_out_gpu.bin", &chained, "is an input of this command");
    assert_keeps(&place, "dump_wei.bin", &format!("{LAYER} -o 1 -F 0 -S igemm_sm90"), "runs only on a GPU");
}

#[test]
#[cfg(unix)]
fn links_and_permissions_survive() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let place = place(&[("log", LAYER)]);
    let [file, link] = ["file", "link"].map(|name| place.path().join(name));
    symlink("file", &link).unwrap();
    assert_eq!(run(&place, "replay log --report link").status, 0);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    assert_eq!(run(&place, "replay log --report link").status, 0);
    assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o600);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o400)).unwrap();
    assert_keeps(&place, "file", "replay log --report link", "read-only");
}

#[test]
#[cfg(unix)]
fn an_interrupted_replay_hands_over_its_finished_rows() {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    // The second line's error shows that the first is done. The third would take minutes.
    let log = format!("{LAYER}\nconv -u 0\nconv -n 8 -c 256 -k 256 -H 64 -W 64 -y 15 -x 15 -S reference");
    let place = place(&[("log", &log)]);
    let mut command = crate::run::command(place.path(), &[], "replay log --report out.html");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut errors = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(errors.any(|line| line.unwrap().starts_with("log:2: error")));
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());

    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(2));
    assert!(String::from_utf8(output.stdout).unwrap().contains("2 passes: 1 verified, 1 failed"));
    let page = String::from_utf8(read(&place, "out.html")).unwrap();
    assert!(page.contains("was interrupted") && page.contains("1 of 2 passes verified"));
}

#[test]
fn the_selftests_report_replaces_only_an_earlier_one() {
    let folder = tempfile::tempdir().unwrap();
    let selftest = |flags: &str| run_in(folder.path(), &format!("selftest --op glu --check results {flags}"), &[]);
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    for cases in [1, 2] {
        let outcome = selftest(&format!("--cases {cases} --report report.txt"));
        assert_eq!(outcome.status, 0, "{}", outcome.err);
        let report = read("report.txt");
        assert!(report.contains(&format!("--cases {cases}")) && report.contains("\ndevice: cpu ("), "{report}");
        assert!(report.ends_with(&outcome.out), "{report}");
    }
    let earlier = read("report.txt");
    assert_eq!(selftest("--solver none --report report.txt").status, 2);
    assert_eq!(read("report.txt"), earlier);

    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    assert!(selftest("--report notes.txt").err.contains("is not a report of oxidnn's selftest"));
    assert_eq!(read("notes.txt"), "mine");
}
