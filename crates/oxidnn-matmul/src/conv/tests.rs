use oxidnn_check::check_every_cpu_solution;

#[test]
fn every_cpu_solution_matches_the_reference() {
    check_every_cpu_solution(super::random::random, 160);
}
