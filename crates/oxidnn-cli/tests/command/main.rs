//! The command as users run it: its output, its status, its files, and the logs that it reads.

mod files;
#[cfg(target_os = "linux")]
mod nvidia;
mod releases;
mod run;
mod stored;
#[cfg(target_os = "linux")]
mod stress;
mod targets;
mod tuning;
mod winograd;

use run::{Outcome, replay, rows, run, run_in};
use serde_json::Value;

const MESSY: &str = include_str!("../logs/messy.log");
const SMALL: &str = "conv -n 2 -c 4 -H 6 -W 5 -k 8 -y 3 -x 2";

#[test]
fn prints_the_lines_that_scripts_parse() {
    let Outcome { status, out, err } = run(&format!("{SMALL} -t 1 -b 1 -w 1"));
    assert_eq!(status, 0, "{err}");
    assert!(err.starts_with("device: cpu"));
    let expected = [
        "MIOpenDriver conv -n 2",
        "PRNG seed: 12345678",
        "Wall-clock Time Forward Conv. Elapsed: ",
        "MIOpen Forward Conv. Algorithm: ",
        "GPU Kernel Time Forward Conv. Elapsed: ",
        "stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs",
        "stats: fwd-conv3x2u1, 2, 4, 4, 4, 3, 2, 8,  12288, 1728, 1024, ",
        "GPU Kernel Time Forward Conv. Bias Elapsed: ",
        "Forward Convolution Verifies OK on CPU reference (",
        "stats: bwdd-conv3x2u1, 2, 4, 3, 2, 8, 4, 4,  12288, 1792, 960, ",
        "Backward Convolution Data Verifies OK on CPU reference (",
        "GPU Kernel Time Backward Weights Conv. Elapsed: ",
        "Backward Convolution Weights Verifies OK on CPU reference (",
        "GPU Kernel Time Backward Bias Conv. Elapsed: ",
        "Backward Convolution Bias Verifies OK on CPU reference (",
    ];
    let mut lines = out.lines();
    for start in expected {
        assert!(lines.any(|line| line.starts_with(start)), "no \"{start}\" in its place in\n{out}");
    }
}

#[test]
fn bad_input_names_its_cause() {
    let cases = [
        ("conv --frobnicate 1", 2, "'--frobnicate'"),
        ("conv -n", 2, "--batchsize"),
        ("conv -n 3x", 2, "'3x' for '--batchsize"),
        ("conv -n 99999999999999999999", 2, "not a whole number that fits"),
        ("conv -p -1", 2, "--pad_h (-p) must be at least 0, got -1"),
        ("conv -u 0", 2, "--conv_stride_h (-u) must be at least 1, got 0"),
        ("conv -c 4 -k 6 -g 4", 2, "a divisor of the 4 input and the 6 output channels, got 4"),
        ("conv -H 2 -y 5 -p 1", 2, "at most the padded input's 4, got 5"),
        ("conv -i 0", 2, "--iter (-i) must be at least 1"),
        ("conv -F 8", 2, "from 0 to 7"),
        ("conv -m sideways", 2, "conv or trans"),
        ("conv -I NHCX", 2, "got NHCX"),
        ("conv -I NCHWc4", 2, "the channels of x in NCHWc4 must be a multiple of 4, got 3"),
        ("conv -c 4 -I CHWN -Z 1 -L 4", 2, "CHWNc is for filters"),
        ("conv -Z 1 -L 2", 2, "4 or 8"),
        ("CBAInfer -c 4 -I NCHWc4", 2, "only conv takes vector layouts"),
        ("convfp16 -U fp4", 2, "fp8, bf8 or -1"),
        ("convint8 -U fp8", 2, "under a cast to fp8"),
        ("convfp8", 2, "fp8 is not supported"),
        ("conv -S fastest", 2, "got fastest"),
        ("conv -d absent.bin", 2, "cannot read the data file absent.bin"),
        ("conv -n 2000000000 -c 2000000000 -H 2000000000", 2, "under 2^56 bytes"),
        ("conv -n 100000 -c 1000 -H 300 -W 300 -k 1", 1, "out of memory"),
        ("conv -n 1 -S igemm_sm90", 1, "igemm_sm90: runs only on a GPU"),
        ("convolve", 2, "unknown command 'convolve'"),
        ("replay absent.log", 2, "cannot read absent.log"),
    ];
    for (line, status, cause) in cases {
        let outcome = run(line);
        assert!(outcome.status == status && outcome.err.contains(cause), "{line}: {} {}", outcome.status, outcome.err);
    }
}

#[test]
fn flags_without_a_meaning_get_a_notice() {
    let Outcome { status, out, err } = run(&format!("{SMALL} -F 1 -G 1 -& 2 -S 107"));
    assert_eq!(status, 0);
    assert!(err.contains("note: --gpualloc (-G) has no effect") && err.contains("--tuning_policy (-&)"), "{err}");
    assert!(out.contains("Forward Conv solutions available: ") && out.contains("Warning: Solution id (107)"), "{out}");
    assert!(run("convint8 -n 1").out.ends_with("Int8 Backward Convolution is not supported\n"));
}

#[test]
fn same_padding_is_miopens() {
    let outcome = replay("MIOpenDriver conv -n 1 -H 8 -W 7 -y 4 -x 3 -v 2 -z same -F 1", "--json");
    assert!(rows(&outcome)[0]["command"].as_str().unwrap().contains("-y 4 -x 3 -p 1 -q 1 -u 1 -v 2 -l 1 -j 1 -m conv"));
}

#[test]
fn input_files_and_dumps() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_ne_bytes()).collect::<Vec<_>>();
    std::fs::write(folder.path().join("x"), bytes(&[1.0, 2.0, 3.0])).unwrap();
    std::fs::write(folder.path().join("w"), bytes(&[1.0, 10.0])).unwrap();
    let layer = "conv -n 1 -c 1 -k 1 -H 1 -y 1 -W 3 -x 2 -o 1";

    let short = run_in(folder.path(), &format!("{layer} -d w"), &[]);
    assert!(short.status == 2 && short.err.contains("too short: it has 8 bytes"), "{}", short.err);
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);

    assert_eq!(run_in(folder.path(), &format!("{layer} -d x -e w -D w"), &[]).status, 0);
    let dump = |name| std::fs::read(folder.path().join(format!("dump_{name}.bin"))).unwrap();
    assert_eq!([dump("fwd_out_gpu"), dump("fwd_out_cpu")], [bytes(&[21.0, 32.0]), bytes(&[21.0, 32.0])]);
    assert_eq!([dump("bwd_din_gpu"), dump("in")], [bytes(&[1.0, 20.0, 100.0]), bytes(&[1.0, 2.0, 3.0])]);
}

#[test]
fn a_messy_log_lists_the_same_in_every_encoding() {
    let mut expected: Vec<_> = include_str!("../logs/messy.expected.txt").lines().collect();
    expected.dedup();
    let count =
        |line: &str| [("-W 64", 128), ("-m trans", 7)].iter().find(|it| line.contains(it.0)).map_or(1, |it| it.1);
    let expected: String = expected.iter().map(|line| format!("{} {line}\n", count(line))).collect();

    let crlf = MESSY.replace('\n', "\r\n");
    let marked = format!("\u{feff}{MESSY}");
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let stray: Vec<u8> =
        MESSY.lines().flat_map(|line| [b"\xff\xc3", line.as_bytes(), b"\n"].concat()).skip(2).collect();
    let logs = [
        MESSY.into(),
        crlf.into(),
        MESSY.replace('\n', "\r").into(),
        marked.clone().into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        stray,
    ];
    for (index, log) in logs.into_iter().enumerate() {
        let outcome = replay(log, "--list");
        assert_eq!((outcome.status, &outcome.out), (0, &expected), "variant {index}");
        // Where carriage returns end the lines, those of a progress bar count too.
        let note = format!("log:{}: note: the shell variable", if index == 2 { 36 } else { 33 });
        assert!(outcome.err.contains(&note), "variant {index}: {}", outcome.err);
    }
    for (log, cause) in [(utf16(MESSY, u16::to_le_bytes), "byte-order mark"), (b"\x1f\x8b\x08".into(), "not decode")] {
        let outcome = replay(log, "--list");
        assert!(outcome.status == 1 && outcome.out.is_empty() && outcome.err.contains(cause), "{}", outcome.err);
    }
}

#[test]
fn other_things_that_surround_commands() {
    let logs = [
        "\x1b[32mMIOpen(HIP): Command [X] ./bin/MIOpenDriver conv -n 1 -# 2\x1b[0m",
        "{\"log\":\"./bin/MIOpenDriver conv -n 1 -# 2\\n\",\"stream\":\"stderr\"}",
        "I ran `MIOpenDriver conv \u{2013}n\u{a0}1 '-#' 2` and it was slow. MIOpenDriver conv is odd.",
        "\"C:\\Program Files\\MIOpenDriver.exe\" conv ^\n -n 1 -\\# 2 > out.txt",
        "MIOpenDriver conv -n 1 -# 2MIOpen(HIP): Info [Find] done",
    ];
    for log in logs {
        assert_eq!(replay(log, "--list").out, "1 MIOpenDriver conv -n 1 -# 2\n", "{log}");
    }
}

#[test]
fn a_bad_line_is_reported_and_the_others_still_run() {
    let endless = format!("MIOpenDriver conv {}", "-n 1 ".repeat(300_000));
    let log = format!(
        "MIOpenDriver conv -u 0\n3 MIOpenDriver {SMALL} -F 5\n{endless}\nMIOpenDriver cnov -n 1\nMIOpenDriver {SMALL} -t 1 -F 5\n"
    );
    let outcome = replay(log, "--json");
    assert_eq!(outcome.status, 1);
    assert!(
        ["log:1: error: --conv_stride_h", "log:3: error: a line", "log:4: error: unknown"]
            .iter()
            .all(|it| outcome.err.contains(it))
    );
    let brief = |row: &Value| {
        format!("{} {} {} {} {}", row["line"], row["count"], row["pass"], row["verified"], row["time_us"].is_null())
    };
    let expected = [
        "1 1 null null true",
        "2 4 \"forward\" true false",
        "2 4 \"backward_weights\" true false",
        "3 1 null null true",
        "4 1 null null true",
    ];
    assert_eq!(rows(&outcome).iter().map(brief).collect::<Vec<_>>(), expected);
    assert_eq!(replay("nothing here\n", "").status, 1);
}

#[test]
fn the_logger_counts_a_transposed_layers_filters_by_group() {
    let command = "MIOpenDriver conv -n 1 -c 4 -k 2 -g 2 -u 2 -m trans -F 1";
    let outcome = replay(format!("{command}\nMIOpen(HIP): Command [LogCmdConvolution] {command}"), "--list");
    assert_eq!(outcome.out, format!("1 {command}\n1 {}\n", command.replace("-k 2", "-k 4")));
    assert!(
        outcome.err.contains("is run as -k 4")
            && outcome.err.contains("does not log a transposed convolution's output padding")
    );
}

#[test]
fn our_own_log_replays() {
    let logged = run_in(
        tempfile::tempdir().unwrap().path(),
        &format!("{SMALL} --tune -t 1 --pad_end_h 2 --beta 0.5 -I NHWC"),
        &[("OXIDNN_LOG_CMD", "1")],
    );
    let rows = rows(&replay(logged.err, "--json --cold"));
    assert_eq!(
        rows.iter().map(|row| row["pass"].as_str().unwrap()).collect::<Vec<_>>(),
        ["forward", "backward_data", "backward_weights"]
    );
    assert!(rows.iter().all(|row| row["count"] == 1 && row["command"].as_str().unwrap().contains("--pad_end_h 2 --in_layout NHWC")));
}

#[test]
fn our_own_log_counts_each_pass_of_a_pool_once() {
    let logged = run_in(tempfile::tempdir().unwrap().path(), "pool -W 1x2x6x6", &[("OXIDNN_LOG_CMD", "1")]);
    let rows = rows(&replay(logged.err.repeat(3), "--json"));
    let counts = Vec::from_iter(rows.iter().map(|row| format!("{} {}", row["count"], row["pass"])));
    assert_eq!(counts, ["3 \"forward\"", "3 \"backward\""]);
}

#[test]
fn explain_gives_estimates_and_reasons() {
    let Outcome { status, out, .. } = run(&format!("explain {SMALL} -F 1"));
    assert!(
        status == 0 && out.contains("estimate us") && out.contains("igemm_sm90 declines: runs only on a GPU"),
        "{out}"
    );
}

#[test]
fn every_base_verifies_with_its_default_flags() {
    for base in include_str!("bases.txt").split_whitespace() {
        let outcome = run(&format!("{base} -V 1"));
        assert_eq!(outcome.status, 0, "{base}: {}{}", outcome.out, outcome.err);
        assert!(outcome.out.to_lowercase().contains("verifies"), "{base}: {}", outcome.out);
    }
}
