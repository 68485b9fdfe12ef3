//! The flags and the logs of MIOpen's releases, old and current.

use crate::run::{replay, rows};

const LOGGER: &str = "MIOpen(HIP): Command [Log] ./bin/MIOpenDriver";

/// Each line in some release's spelling, and the same in the usual one.
const SPELLINGS: &[(&str, &str)] = &[
    ("layernorm -N 4 -C 8 -H 6 -W 5 --layout NHWC -o 1 -u 1", "layernorm -X 4x8x6x5,NHWC -o 1"),
    ("layernormbfp16 -N 4 -C 0 -H 0 -W 64 -o 1 -L NW", "layernormbfp16 -X 4x64"),
    ("layernorm --in_n 4 --in_c 8 --in_d 3 --in_h 6 --in_w 5 -L NDHWC", "layernorm -X 4x8x3x6x5,NDHWC -o 3"),
    ("layernorm -n 2 --in_channels 4 -H 0 -W 5 --nomalized_dim 1", "layernorm -X 2x4x5 -o 1"),
    ("addlayernorm -X 2x8 -m 1 --mt 1", "addlayernorm -X 2x8 -m 3"),
    ("t5layernorm -X 2x8 -m 0 -F 1 -u 1", "t5layernorm -X 2x8 -m 4 -F 1"),
    ("groupnorm -n 1 -c 4 -D 0 -u 1", "groupnorm --shape 1x4x14x14"),
    ("conv -n 1 -F 1 --winograd --conv_stride_0 2 --conv_stride_1 3", "conv -n 1 -F 1 -u 2 -v 3 --winograd 1"),
    ("pool -n 2 -c 3 -H 8 -W 9 --pool_stride_0 2 -F 1 -U 1", "pool -W 2x3x8x9 -u 2 -F 1"),
    ("pool -d 3 -n 1 -c 2 -D 4 -H 5 -W 6 -F 1", "pool -W 1x2x4x5x6 -F 1"),
    ("sumfp16 -n 2 -c 3 -W 4 -R 2", "reducecalculationfp16 -X 2x3x4 -R 2 -O 2"),
    ("LOGGER sumfp32 -n 2 -c 5 -F 1 -n 1", "reducecalculation -X 2x5 -N 1"),
    ("argmax -n 2 -c 0 -W 4", "reduceextreme -X 2x4 -O 2"),
    ("rope -input 1x2x2x4", "rope -X 1x2x2x4"),
    ("activ -n 1 -m 6 -P 2 -J 1 -F 1", "activ -n 1 -m 6 -G 2 -F 1"),
    ("bnorm -n 2 -M 1", "bnorm -n 2 -m 1"),
    ("LOGGER bnorm -n 3 -m 1 --forw 2 -b 0 -r 1", "LOGGER bnorm -n 3 -m 1 --forw 2 -b 0 -s 1"),
    ("gemm --batchsize 2 -m 2 -n 2 -k 2 -p 1", "gemm -b 2 -m 2 -n 2 -k 2"),
    ("cat -1 2x2 -2 2x2 -M 1", "cat -1 2x2 -2 2x2"),
    ("ctc -p 1", "ctc"),
    ("dropout -F 1 -u 1", "dropout -F 1"),
    ("reduce -D 2,3 -R 0 -m 1", "reduce -D 2,3 -R 0"),
    ("transformersadamw -d 4 -M 1", "transformersadamw -d 4"),
];

#[test]
fn each_spelling_runs_the_same_problem() {
    let log: String = SPELLINGS.iter().map(|(other, usual)| format!("{other}\nMIOpenDriver {usual}\n")).collect();
    let outcome = replay(log.replace("MIOpenDriver LOGGER", "LOGGER").replace("LOGGER", LOGGER), "--json");
    assert_eq!(outcome.status, 0, "{}", outcome.err);
    let rows = rows(&outcome);
    assert!(rows.iter().all(|row| row["count"] == 2 && row["verified"] == true), "{}", outcome.out);
    assert_eq!(rows.len(), SPELLINGS.len());
}

#[test]
fn a_find_line_is_no_further_run() {
    let find = LOGGER.replace("[Log]", "[LogCmdFindConvolution]");
    let log = format!(
        "{find} conv -n 1 -F 1\n{LOGGER} conv -n 1 -F 1\n{LOGGER} conv -n 1 -F 1\n\
         {find} conv -n 2 -F 1 -S 0\n{LOGGER} conv -n 2 -F 1 -S 85\n\
         {find} conv -n 3 -F 1\n{find} conv -n 3 -F 1\n"
    );
    let expected =
        "2 MIOpenDriver conv -n 1 -F 1\n1 MIOpenDriver conv -n 2 -F 1 -S 85\n1 MIOpenDriver conv -n 3 -F 1\n";
    assert_eq!(replay(log, "--list").out, expected);
}
