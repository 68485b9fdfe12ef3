#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(super::random::random, 60);
}
