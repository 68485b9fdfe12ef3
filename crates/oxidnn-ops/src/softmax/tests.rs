#[test]
fn every_cpu_solution_matches_the_reference() {
    crate::testing::check_every_cpu_solution(super::random, 80);
}
