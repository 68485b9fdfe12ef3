//! Runs every op's CPU solvers against its reference. `OXIDNN_OPS=a,b` limits this to some ops.

use oxidnn_check::{check_every_cpu_solution, is_wanted};
use oxidnn_registry::OPS;

#[test]
fn every_cpu_solution_matches_the_reference() {
    let wanted = Vec::from_iter(OPS.iter().filter(|(name, _)| is_wanted(name)));
    assert!(!wanted.is_empty(), "OXIDNN_OPS names no op");
    for &(name, generator) in wanted {
        println!("{name}");
        check_every_cpu_solution(generator, 200);
    }
}
