//! The command among other processes, on bad disks, short of memory, and on absurd input.

use std::io::{BufWriter, Write};
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use oxidnn_check::skip;
use serde_json::json;

use crate::run::{command, finish, replay, rows, run, run_in};

const LAYER: &str = "MIOpenDriver conv -n 2 -c 24 -k 40 -H 9 -W 9 -y 2 -x 2 -F 1\n";

/// An export whose entries have the same keys for every `writer`, and a length of the writer's own.
fn export(writer: usize, entries: usize) -> String {
    let ranking = vec![(format!("writer:{writer}"), 1.0); 300 * (writer + 1)];
    let entry = |index| json!({"device": "d", "problem": format!("p{index}"), "choices": "0", "ranking": ranking});
    let header = json!({"format": "oxidnn tuning", "version": 1, "entries": entries});
    [header].into_iter().chain((0..entries).map(entry)).map(|line| format!("{line}\n")).collect()
}

/// The write calls that a process has made.
fn writes(child: &Child) -> usize {
    let counts = fs::read_to_string(format!("/proc/{}/io", child.id())).unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse().ok()).unwrap_or(0)
}

#[test]
fn eight_processes_share_a_cache_while_half_are_killed_as_they_write() {
    const ENTRIES: usize = 60;
    let place = tempfile::tempdir().unwrap();
    let folder = place.path();
    fs::write(folder.join("log"), LAYER).unwrap();
    let start = |line: &str| command(folder, &[], line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    thread::scope(|scope| {
        for writer in 0..6 {
            scope.spawn(move || {
                fs::write(folder.join(writer.to_string()), export(writer, ENTRIES)).unwrap();
                let line = format!("cache import {writer}");
                if writer == 0 {
                    return assert!(start(&line).wait().unwrap().success());
                }
                // The kernel ends this one in the middle of a write, as its file passes a size.
                if writer == 1 {
                    let limited = ["sh", "-c", r#"ulimit -c 0; ulimit -f 4; exec "$@""#, "sh"];
                    return assert_eq!(command(folder, &limited, &line).output().unwrap().status.code(), None);
                }
                let mut child = start(&line);
                while writes(&child) < 5 * writer && child.try_wait().unwrap().is_none() {
                    thread::yield_now();
                }
                child.kill().unwrap();
                child.wait().unwrap();
            });
        }
        for line in ["tune log", "replay log --tune"] {
            scope.spawn(move || assert!(start(line).wait().unwrap().success(), "{line}"));
        }
    });
    let outcome = run_in(folder, "cache", &[]);
    assert!(outcome.out.ends_with(&format!("{} tuned problems\n", ENTRIES + 1)), "{}", outcome.out);
    assert_eq!(outcome.err, "", "no entry is damaged");
}

/// Runs `script` with a disk of 64 KiB at `disk`, which holds the cache, and with the command as `"$@"`. The disk is
/// real, in a mount namespace of its own, so it stops root too. `None` where the system allows no such thing.
fn on_a_small_disk(folder: &Path, script: &str) -> Option<String> {
    let script = format!("mkdir disk; mount -t tmpfs -o size=64k none disk || exit 77; exec 2>&1; {script}; exit 0");
    let mut command = command(folder, &["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"], "");
    match command.env("OXIDNN_CACHE_DIR", "disk").output() {
        Ok(output) if output.status.success() => Some(String::from_utf8(output.stdout).unwrap()),
        refusal => {
            let why = refusal.map_or_else(|why| why.to_string(), |it| String::from_utf8_lossy(&it.stderr).into());
            skip("a full and a read-only disk", &why);
            None
        }
    }
}

#[test]
fn a_full_or_read_only_disk_loses_nothing_and_stops_only_what_must_write() {
    let faults = [("cat /dev/zero >disk/ballast", "No space left"), ("mount -o remount,ro disk", "Read-only file")];
    for (fault, cause) in faults {
        let place = tempfile::tempdir().unwrap();
        fs::write(place.path().join("old"), LAYER).unwrap();
        fs::write(place.path().join("new"), LAYER.replace("-n 2", "-n 3")).unwrap();
        let script = format!(
            r#""$@" tune old; "$@" cache export disk/export; echo kept >>disk/export; {fault}; echo ===
            "$@" replay new --tune; echo "=== $?"; "$@" tune new; echo "=== $?"
            "$@" cache export disk/export; echo "=== $?"; "$@" cache; cat disk/export; ls -A disk disk/tuning"#
        );
        let Some(output) = on_a_small_disk(place.path(), &script) else { return };
        let [_, replayed, tuned, exported, left] = Vec::from_iter(output.split("==="))[..] else { panic!("{output}") };
        assert!(replayed.contains("1 verified") && tuned.starts_with(" 0"), "{output}");
        assert!(tuned.contains(cause) && exported.starts_with(" 1"), "{output}");
        assert!(exported.contains(cause) && left.starts_with(" 1"), "{output}");
        assert!(
            left.contains("1 tuned problems\n{") && left.contains("}\nkept\n") && !left.contains(".tmp"),
            "{output}"
        );
    }
}

#[test]
fn tuning_fails_if_the_disk_fills_meanwhile() {
    let place = tempfile::tempdir().unwrap();
    fs::write(place.path().join("log"), format!("{LAYER}{}", LAYER.replace("-n 2", "-n 3"))).unwrap();
    // One page is left, which the first entry takes.
    let script = r#"head -c $((65536 - $(getconf PAGESIZE))) /dev/zero >disk/ballast; "$@" tune log; echo "status $?""#;
    let Some(output) = on_a_small_disk(place.path(), script) else { return };
    assert!(
        output.contains("cannot write to disk/tuning: No space left") && output.ends_with("status 1\n"),
        "{output}"
    );
}

#[test]
fn an_export_goes_through_a_link_or_a_pipe() {
    let place = tempfile::tempdir().unwrap();
    let [file, link, pipe] = ["file", "link", "pipe"].map(|name| place.path().join(name));
    fs::write(&file, export(0, 2)).unwrap();
    fs::write(place.path().join("one"), export(0, 1)).unwrap();
    assert_eq!(run_in(place.path(), "cache import one", &[]).status, 0);
    symlink(&file, &link).unwrap();
    assert_eq!(run_in(place.path(), "cache export link", &[]).status, 0);
    assert!(link.is_symlink() && fs::read_to_string(&file).unwrap().lines().count() == 2);

    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = thread::spawn(|| fs::read_to_string(pipe).unwrap());
    assert_eq!(run_in(place.path(), "cache export pipe", &[]).status, 0);
    assert!(place.path().join("pipe").metadata().unwrap().file_type().is_fifo());
    assert!(reader.join().unwrap().contains("oxidnn tuning"));
}

#[test]
fn a_replay_carries_on_after_running_out_of_memory() {
    let place = tempfile::tempdir().unwrap();
    // More than any machine has, and then more than this process may have.
    let log =
        format!("MIOpenDriver activ --shape 99000000000000 -F 1\nMIOpenDriver activ --shape 400000000 -F 1\n{LAYER}");
    fs::write(place.path().join("log"), log).unwrap();
    let limited = ["sh", "-c", r#"ulimit -v 1000000; exec "$@""#, "sh"];
    let outcome = finish(command(place.path(), &limited, "replay log --json").env("OXIDNN_NUM_THREADS", "2"));
    let [absurd, large, small] = &rows(&outcome)[..] else { panic!("{}", outcome.err) };
    assert!([absurd, large].iter().all(|row| row["failure"].as_str().unwrap().starts_with("out of memory on cpu")));
    assert!(outcome.status == 1 && small["verified"] == true);
}

/// `OXIDNN_LOG_LINES` sets the length.
#[test]
fn a_long_log_streams_in_bounded_memory() {
    let lines = std::env::var("OXIDNN_LOG_LINES").map_or(40_000, |lines| lines.parse().unwrap());
    let place = tempfile::tempdir().unwrap();
    let mut child = command(place.path(), &[], "replay - --list");
    let mut child = child.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut log = BufWriter::new(child.stdin.take().unwrap());
    let mut peak_kib_after = |numbers: std::ops::Range<usize>| -> usize {
        for number in numbers {
            writeln!(log, "[{number}] MIOpen(HIP): Command [Log] ./bin/MIOpenDriver conv -n {} -F 1", number % 100)
                .unwrap();
        }
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok()).unwrap()
    };
    // The pipe holds a small part of these first lines, so the command has read the rest when they are written.
    let early = peak_kib_after(0..5000);
    let late = peak_kib_after(5000..lines);
    assert!(late < early + 512, "{early} KiB grew to {late}");
    println!("{early} KiB after 5000 lines, {late} after {lines}");
    drop(log);
    let listed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    let counts = listed.lines().map(|line| line.split(' ').next().unwrap().parse::<usize>().unwrap());
    assert_eq!((listed.lines().count(), counts.sum::<usize>()), (100, lines));
}

#[test]
fn what_is_absurd_is_refused_with_the_limit() {
    let lines = [
        ("activ --shape 1x1x1x1x1x1x1x1x1", "rank must be at most 8, got 9"),
        ("activ --shape 4294967296x4294967296", "under 2^56 bytes"),
        ("activ --shape 2 --in_strides 18446744073709551615", "under 2^56 bytes"),
        ("conv -p 1073741824", "2^30"),
        ("pool -y 536870912", "2^29"),
        ("rnn -k 2147483647", "--seq_len (-k) must be from 0 to"),
        ("rnn -l 2147483647", "layers must be"),
        ("ctc -n 2147483647", "from 0 to 1048576"),
    ];
    for (line, limit) in lines {
        let outcome = run(line);
        assert!(outcome.status == 2 && outcome.err.contains(limit), "{line}: {}", outcome.err);
    }
    let logs = [
        (format!("MIOpenDriver conv {}", "-n 1 ".repeat(500)), "at most 1000 words"),
        (format!("MIOpenDriver conv \\\n{}", "-n 1 \\\n".repeat(200_000)), "at most 1048576 bytes"),
        (format!("MIOpenDriver conv \\\n{}\n", "-n 1 ".repeat(300_000)), "at most 1048576 bytes"),
    ];
    for (log, limit) in logs {
        let outcome = replay(log, "--list");
        assert!(outcome.status == 1 && outcome.err.contains("log:1: error: a "), "{limit}: {}", outcome.err);
        assert!(outcome.err.contains(limit), "{limit}: {}", outcome.err);
    }
    let binary = [b"x", &[0xff; 500_000][..], b"\n", LAYER.as_bytes()].concat();
    assert_eq!(replay(binary, "--list").out, format!("1 {LAYER}"));
}
