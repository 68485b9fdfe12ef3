//! Pooling over windows that are larger than random problems have, which groups of threads or of blocks share.

use oxidnn_core::device::Target;
use oxidnn_core::plan::Candidates;

use crate::every_solution::{case_of, check_bytes};

#[test]
fn every_solution_takes_large_windows() {
    // Whether it can run as a reduction, and the flags.
    let lines = [
        (true, "--input 1x2x130x140 -m avg --adaptive 1"),
        (true, "--input 2x4x70x41,NHWC -y 16 -x 17 -v 33 -u 20 --dilation_h 2 -m avg_in"),
        (false, "--input 1x2x61x60 --output 1x2x3x2 -m avg --adaptive 1"),
        (false, "--input 1x1x1500 -x 400 -q 150 -m avg"),
        (
            false,
            "--input 1x2x9x20x90 -Z 5 -y 7 -x 37 -s 3 -v 6 -u 50 -o 2 -p 3 -q 9 --dilation_w 2 -M 0 --save_indices 1",
        ),
        (false, "--input 1x3x45x50,NHWC --output 1x3x2x3 --adaptive 1 -M 1 --save_indices 1"),
    ];
    let gpu = Target::Gpu(oxidnn_backends::target("h100").unwrap());
    for (is_reduction, flags) in lines {
        let case = &case_of(&format!("pool -F 1 {flags}"));
        let offered = Candidates::of(&*case.problem, &gpu).offered;
        assert_eq!(offered.iter().any(|it| it.solver == "pool_reduction"), is_reduction, "{flags}");
        check_bytes(case, &[], "y", |_| ());
    }
}

#[test]
fn every_solution_gathers_a_gradient_from_many_windows() {
    for mode in ["avg", "max"] {
        let case = case_of(&format!("pool -F 2 --input 1x3x15x17,NHWC -y 13 -x 13 -p 6 -q 6 -u 1 -v 1 -m {mode}"));
        check_bytes(&case, &[], "dx", |_| ());
    }
}
