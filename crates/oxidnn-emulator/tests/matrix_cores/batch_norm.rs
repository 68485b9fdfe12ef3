//! The batch norm that keeps values in shared memory. The emulator runs one block at a time, as a GPU does whose other
//! multiprocessors are all busy. So the first block of a tile must sum every part, and a wait for another is a fault.

use super::{cases_of, check_solution, open};

#[test]
fn one_free_multiprocessor_is_enough() {
    let Some(device) = open(&oxidnn_backends::target("sm_80").unwrap()) else { return };
    let lines = [
        // Two rounds, with running statistics that are updated in place.
        ("32x1_parts3", "bnormfp16 -n 5 -c 64 -H 15 -W 15 -m 1 -F 1 -s 1 -r 1 --layout NHWC"),
        // Two reductions, each with more steps than the ring holds, of which the second writes dresidual.
        ("parts3", "bnorm -n 9 -c 1 -H 60 -W 60 -m 1 -F 0 -b 1 -s 0 --residual 1 --activation relu"),
    ];
    for (wanted, line) in lines {
        for case in cases_of(line) {
            check_solution(&device, &case, &format!("resident_sm80*{wanted}"))
                .unwrap_or_else(|it| panic!("{line}: {it}"));
        }
    }
}
