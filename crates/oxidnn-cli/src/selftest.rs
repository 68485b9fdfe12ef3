//! `oxidnn selftest`.

use clap::Args;
use oxidnn_check::Selftest;
use oxidnn_core::device::DeviceName;
use oxidnn_core::invalid;
use oxidnn_ops::OPS;

use crate::{Failure, Result, devices};

#[derive(Args)]
pub struct Settings {
    /// Random problems for each op
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    cases: u32,
    /// Chooses the problems
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Test only this op; "huge" is tensors that span more than 2^31 elements, which take 10 GB
    #[arg(long)]
    op: Vec<String>,
    /// Check only this many of each solver's configurations for a problem [default: all]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    configs: Option<u32>,
}

const HUGE: &str = "huge";

impl Settings {
    pub fn run(&self, device: Option<DeviceName>) -> Result<()> {
        let names = || OPS.iter().map(|&(name, _)| name);
        let draw = |name: &str| match OPS.iter().find(|(known, _)| *known == name) {
            Some(&(_, generator)) => Selftest::draw(generator, self.seed, self.cases as usize),
            None if name == HUGE => oxidnn_ops::huge_cases().map(Selftest::of),
            None => {
                Err(invalid("--op", format_args!("one of {}, {HUGE}", names().collect::<Vec<_>>().join(", ")), name))
            }
        };
        let chosen: Vec<&str> =
            if self.op.is_empty() { names().collect() } else { self.op.iter().map(String::as_str).collect() };
        let tests = chosen.iter().map(|name| draw(name)).collect::<oxidnn_core::Result<Vec<_>>>()?;

        let (device, mut failures) = (devices::open(device)?, 0);
        for (name, mut test) in chosen.into_iter().zip(tests) {
            test.solutions_per_solver = self.configs.map_or(usize::MAX, |configs| configs as usize);
            let summary = test.run(&device)?;
            summary.failures.iter().for_each(|failure| say!("FAILED {failure}"));
            let counts: Vec<_> = summary.checked.iter().map(|(solver, count)| format!("{solver} {count}")).collect();
            say!(
                "{name}: {} problems; solutions checked: {}; {} failed",
                test.cases().len(),
                counts.join(", "),
                summary.failures.len()
            );
            failures += summary.failures.len();
        }
        say!("selftest {}", if failures == 0 { "passed" } else { "FAILED" });
        Failure::unless(failures == 0)
    }
}
