//! MIOpenDriver's output lines as templates, which is all that most base commands need.
//!
//! | Blank | Becomes |
//! | --- | --- |
//! | `{D}`, `{dir}` | `Forward` or `Backward`; `fwd` or `bwd` |
//! | `{name}` | The op's name |
//! | `{ms}`, `{ms:g}` | The time, as `%f` or `%g` |
//! | `{iterations}` | One less than `-i`. A line with this blank or with `Avg` is printed only if that is not zero |
//! | `{read}`, `{written}`, `{GB/s}` | The traffic |
//! | `{error}`, `{error:g}`, `{limit:g}` | The RMS error, and the same figure for the elements' bounds |

use oxidnn_check::Verdict;
use oxidnn_core::plan::{Case, Problem};

use super::{Flags, Lines, Step, Timing};
use crate::Result;
use crate::print::general;

pub const PLAIN: &[&str] = &["GPU Kernel Time {D} {name} Elapsed: {ms} ms"];
pub const PLAIN_GENERAL: &[&str] = &["GPU Kernel Time {D} {name} Elapsed: {ms:g} ms"];
pub const ON_CPU_AND_GPU: &str = "{D} {name} Verifies on CPU and GPU";
pub const WITH_ERROR: &str = "{D} {name} Verifies on CPU and GPU (err={error})";
pub const OK_ON_REFERENCE: &str = "{D} {name} Verifies OK on CPU reference ({error:g} < {limit:g})";

/// What a base command prints.
#[derive(Clone, Copy)]
pub struct Wording {
    pub name: &'static str,
    pub timing: &'static [&'static str],
    /// It may be several lines.
    pub success: &'static str,
}

impl Wording {
    /// The step `forward` or `backward` for a problem, with the scalars that the flags give by name.
    pub fn step(self, flags: &Flags, forward: bool, problem: impl Problem) -> Result<Step> {
        let outputs = problem.operands().into_iter().filter(|operand| operand.is_output());
        let written = outputs.map(|output| output.desc.bytes() as f64).sum();
        let iterations = flags.integer("iter").saturating_sub(1);
        let lines = Filled { wording: self, forward, iterations, bytes: problem.work().bytes, written };
        Step::new(if forward { "forward" } else { "backward" }, Case::new(problem), lines).with_scalars(flags)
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
