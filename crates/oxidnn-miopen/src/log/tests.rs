//! What the reader makes of lines as people and loggers write them.

use super::{Log, read};

const CONV: &str = "conv -n 2 -c 8 -F 1";

fn log(text: &str) -> Log {
    read(text.replace("CMD", &format!("MIOpenDriver {CONV}")).replace("BARE", CONV).as_bytes()).unwrap()
}

/// Each command after its count, or the message of its fault.
fn listed(log: &Log) -> Vec<String> {
    let line = |entry: &super::Entry| entry.words.clone().map(|words| format!("{} {}", entry.count, words.join(" ")));
    log.entries.iter().map(|entry| line(entry).unwrap_or_else(|fault| fault)).collect()
}

fn assert_counts(count: u64, texts: &[&str]) {
    for text in texts {
        let log = log(text);
        assert_eq!(listed(&log), [format!("{count} {CONV}")], "{text}");
        assert!(log.remarks.is_empty(), "{text}: {}", log.remarks[0].message);
    }
}

#[test]
fn the_program_may_be_ours_or_absent() {
    assert_counts(
        1,
        &[
            "BARE",
            "  BARE  # was conv -n 3",
            "oxidnn BARE",
            "$ ./target/release/oxidnn --device cpu BARE",
            "python -m oxidnn BARE > out.txt",
            "${DRIVER} BARE",
            "miopendriver.exe BARE",
            "- `BARE`",
            "**CMD**",
            "# inference (-F 1 -c 1) and training (-F 0)\nCMD",
            "layer1: BARE",
            "conv \\\n -n 2 -c 8 \\\n -F 1",
            "['oxidnn', 'conv', '-n', '2', '-c', '8', '-F', '1']",
            "\0\0\0\0CMD",
            "python train.py --model rnn --dropout 0.5\noxidnn replay --device cpu log\nBARE",
        ],
    );
    assert_counts(3, &["BARE; oxidnn BARE && CMD"]);
}

#[test]
fn counts_as_people_write_them() {
    let ungrouped = [
        "12 BARE",
        "12 ./bin/CMD",
        "12 oxidnn BARE",
        "12 oxidnn: CMD",
        "     12 MIOpen(HIP): Command [LogCmdConvolution] ./bin/CMD",
        "12x MIOpen(HIP): Command [LogCmdConvolution] ./bin/CMD",
        "12x CMD",
        "12 \u{d7} BARE",
        "x12 CMD",
        "- 12 times: CMD",
        "CMD x12",
        "CMD (12 calls)",
        "CMD 12",
        "CMD: 12",
        "12,CMD",
        "12;CMD;0.35",
        "12\tBARE",
        "CMD,12",
        "BARE\t12",
        "CMD; 12",
        "\"CMD\",\"12\"",
        "12.0,\"CMD\",,",
        "('CMD', 12),",
        "{\"count\": 12, \"command\": \"CMD\"}",
        "| `CMD` | **12** |",
        "| id | count | command |\n|---|---|---|\n| 7 | 12 | CMD |",
        "count;command\n1.2E+01;<b>CMD</b>",
        "layer,command,time_us,Calls\n3,CMD,450,12",
    ];
    assert_counts(12, &ungrouped);
    assert_counts(1200, &["1,200 CMD", "1_200 BARE", "1'200x CMD", "1\u{202f}200 CMD", "\"1,200\",CMD", "CMD;1 200"]);
}

#[test]
fn a_comma_in_a_list_is_no_column() {
    for text in ["reduce -D 4,5,6 -R 0,2", "1,reduce -D 4,5,6 -R 0,2,,", "command,count\nreduce -D 4,5,6 -R 0,2,1"] {
        assert_eq!(listed(&log(text)), ["1 reduce -D 4,5,6 -R 0,2"], "{text}");
    }
    assert_eq!(listed(&log("conv -I NHWC,12\nadam -1 0 -2 0")), ["12 conv -I NHWC", "1 adam -1 0 -2 0"]);
}

#[test]
fn a_solvers_brackets_are_no_redirection() {
    assert_eq!(listed(&log("conv -S Conv<2-3> -F 4>out.txt")), ["1 conv -S Conv<2-3> -F 4"]);
}

#[test]
fn a_number_that_may_be_something_else_gets_a_remark() {
    let texts = [
        "1.200 CMD",
        "3: CMD",
        "1,200,CMD",
        "7,12,CMD",
        "id,command\n7,CMD",
        "count,command\nmany,CMD",
        "count,command\n1,200,CMD",
        "99999999999999999999 CMD",
        "48213 MIOpen(HIP): Command [LogCmdConvolution] ./bin/CMD",
    ];
    for text in texts {
        let log = log(&format!("BARE\n{text}"));
        assert_eq!((listed(&log), log.remarks.len()), (vec![format!("2 {CONV}")], 1), "{text}");
    }
}

#[test]
fn nothing_like_a_command_is_dropped_in_silence() {
    let skipped = [
        "cnov -n 2 -c 8 -F 1",
        "oxidnn cnov -n 2",
        "MIOpenDriver -n 2",
        "# CMD",
        "we ran BARE twice",
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv",
    ];
    for text in skipped {
        let log = log(text);
        assert_eq!((log.entries.len(), log.remarks.len()), (0, 1), "{text}");
    }
    assert!(listed(&log("CMD\n  -k 4 -y 1"))[1].contains("end that with a backslash"));
    assert_eq!(listed(&log("MIOpenDriver conv n 2")), ["1 conv n 2"]);
}

#[test]
fn a_logged_call_counts_once() {
    let logged = |command: &str| format!("MIOpen(HIP): Command [Log] ./bin/MIOpenDriver {command}\n");
    let rnn = "rnn -n 3 -F 1";
    assert_eq!(listed(&log(&format!("{rnn}\n{}", logged(rnn)).repeat(2))), [format!("2 {rnn}")]);
    assert_eq!(listed(&log(&(logged("pool -F 1") + &logged("pool -F 0")))), ["1 pool -F 1", "1 pool -F 2"]);
}

#[test]
fn a_command_in_another_encoding_is_a_fault() {
    let line = format!("MIOpenDriver {CONV}\r\n");
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let marked = utf16(&format!("\u{feff}{line}"));
    let files = [
        ([line.as_bytes(), &marked, &utf16(&line)].concat(), "a NUL byte beside each letter"),
        ([&marked, line.as_bytes()].concat(), "starts as UTF-16, and goes on as UTF-8"),
        ([line.as_bytes(), b"MIOpenDriver conv -n\xa02"].concat(), "neither UTF-8 nor UTF-16"),
    ];
    for (bytes, cause) in files {
        let [first, fault] = &listed(&read(&bytes[..]).unwrap())[..] else { panic!("{cause}") };
        assert!(first.starts_with("1 conv") && fault.contains(cause), "{fault}");
    }
}
