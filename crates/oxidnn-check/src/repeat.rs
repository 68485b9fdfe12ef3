//! Many threads run one plan at once, and must all get the same bits.

use oxidnn_core::Result;
use oxidnn_core::cpu::Pool;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::plan::{Case, Plan};

use crate::Trial;
use crate::selftest::Fault;

const THREADS: usize = 16;

/// Runs a plan from many threads, each of which has a stream of its own.
pub struct ConcurrentRunner {
    threads: Pool,
    streams: Vec<Stream>,
}

impl ConcurrentRunner {
    pub fn new(device: &Device) -> Result<Self> {
        let streams = (0..THREADS).map(|_| Stream::new(device)).collect::<Result<_>>()?;
        Ok(Self { threads: Pool::new(THREADS), streams })
    }

    /// Runs `plan` once alone, and then `runs` times among all threads, each time on new tensors with the same data.
    pub fn repeat(&self, case: &Case, plan: &Plan, runs: usize) -> Fault {
        let outputs = Vec::from_iter(plan.operands().iter().filter(|it| it.is_output()).map(|it| it.name));
        let run = |stream| -> Result<Vec<Vec<u8>>> {
            let mut trial = Trial::new(case, stream, 0)?;
            trial.run(plan, false)?;
            outputs.iter().map(|name| trial.read(name)).collect()
        };
        let expected = run(&self.streams[0])?;
        // For each of a thread's runs that differs, this finds the first output that does.
        let run_thread = |thread: usize| -> Result<Vec<usize>> {
            let mut differing = Vec::new();
            for _ in (thread..runs).step_by(THREADS) {
                let got = run(&self.streams[thread])?;
                differing.extend(got.iter().zip(&expected).position(|(got, expected)| got != expected));
            }
            Ok(differing)
        };
        let mut differing = Vec::new();
        for outcome in self.threads.map(THREADS, run_thread) {
            differing.extend(outcome?);
        }
        let Some(&first) = differing.first() else { return Ok(None) };
        Ok(Some(format!("{} of {runs} runs differ, in {}", differing.len(), outputs[first])))
    }
}
