//! Filling in MIOpenDriver's output lines.

use oxidnn_check::Verdict;
use oxidnn_core::plan::{Case, Problem};

use super::{Flags, Lines, Step, Timing};
use crate::Result;
use crate::wording::Wording;

impl Wording {
    /// The step `forward` or `backward` for a problem, with the scalars that the flags give by name.
    pub fn step(self, flags: &Flags, forward: bool, problem: impl Problem) -> Result<Step> {
        self.step_for_case(flags, forward, Case::new(problem))
    }

    /// As [`step`](Self::step), for a problem of any type.
    pub fn step_for_case(self, flags: &Flags, forward: bool, case: Case) -> Result<Step> {
        self.step_of_pass(flags, if forward { "forward" } else { "backward" }, case)
    }

    /// As [`step`](Self::step), for an op with several backward passes.
    pub fn named_step(self, flags: &Flags, pass: &'static str, problem: impl Problem) -> Result<Step> {
        self.step_of_pass(flags, pass, Case::new(problem))
    }

    fn step_of_pass(self, flags: &Flags, pass: &'static str, case: Case) -> Result<Step> {
        let forward = pass == "forward";
        let problem = &case.problem;
        let outputs = problem.operands().into_iter().filter(|operand| operand.is_output());
        let written = outputs.map(|output| output.desc.bytes() as f64).sum();
        let iterations = flags.integer("iter").saturating_sub(1);
        let lines = Filled { wording: self, forward, iterations, bytes: problem.work().bytes, written };
        Step::new(pass, case, lines).with_scalars(flags)
    }
}

struct Filled {
    wording: Wording,
    forward: bool,
    iterations: i64,
    bytes: f64,
    written: f64,
}

impl Filled {
    fn fill(&self, template: &str, blanks: &[(&str, String)]) -> String {
        let (long, short) = if self.forward { ("Forward", "fwd") } else { ("Backward", "bwd") };
        let text = template.replace("{D}", long).replace("{dir}", short).replace("{name}", self.wording.name);
        blanks.iter().fold(text, |text, (blank, value)| text.replace(blank, value))
    }
}

impl Lines for Filled {
    fn timing(&self, Timing { time_us, wall_us, .. }: &Timing) -> Vec<String> {
        let ms = time_us / 1e3;
        let blanks = [
            ("{ms}", format!("{ms:.6}")),
            ("{ms:g}", general(ms)),
            ("{iterations}", self.iterations.to_string()),
            ("{read}", (self.bytes - self.written).max(0.0).to_string()),
            ("{written}", self.written.to_string()),
            ("{GB/s}", format!("{:.6}", self.bytes / ms.max(1e-9) / 1e6)),
        ];
        let wall = wall_us.map(|(us, _)| format!("Wall-clock Time {{D}} {{name}} Elapsed: {:.6} ms", us / 1e3));
        let is_average = |line: &str| line.contains("Avg") || line.contains("{iterations}");
        let own = self.wording.timing.iter().copied().filter(|line| self.iterations > 0 || !is_average(line));
        wall.as_deref().into_iter().chain(own).map(|line| self.fill(line, &blanks)).collect()
    }

    fn verdict(&self, verdict: &Verdict) -> String {
        let (template, (error, limit)) = match verdict.fault {
            Some(_) => ("{D} {name} FAILED: {error:g} > {limit:g}", verdict.worst),
            None => (self.wording.success, (verdict.rms, verdict.rms_bound)),
        };
        let blanks = [("{error}", format!("{error:.6}")), ("{error:g}", general(error)), ("{limit:g}", general(limit))];
        self.fill(template, &blanks)
    }
}

/// C's `%g`, in which MIOpenDriver prints errors.
pub fn general(value: f64) -> String {
    let trimmed = |digits: &str| {
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }.to_owned()
    };
    let scientific = format!("{value:.5e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((_, exponent @ -4..6)) => trimmed(&format!("{value:.*}", (5 - exponent) as usize)),
        Some((digits, exponent)) => format!("{}e{exponent:+03}", trimmed(digits)),
        None => scientific.to_lowercase(),
    }
}

#[test]
fn general_is_percent_g() {
    let printed =
        [0.0, 1.5e-6, 0.0082, 0.000123456789, 100.0, 1234567.0, 999999.5, f64::NAN, f64::INFINITY].map(general);
    assert_eq!(printed, ["0", "1.5e-06", "0.0082", "0.000123457", "100", "1.23457e+06", "1e+06", "nan", "inf"]);
}
