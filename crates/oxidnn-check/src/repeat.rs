//! Many threads run one plan at once, and must all get the same bits.

use oxidnn_core::Result;
use oxidnn_core::cpu::Pool;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::plan::{Case, Plan};

use crate::Trial;
use crate::selftest::Fault;

const THREADS: usize = 16;

/// Threads, each with a stream of its own.
pub struct Crowd {
    threads: Pool,
    streams: Vec<Stream>,
}

impl Crowd {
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
        let alone = run(&self.streams[0])?;
        let differences = self.threads.map(THREADS, |thread| {
            let differing = |_| run(&self.streams[thread]).map(|got| got.iter().zip(&alone).position(|(a, b)| a != b));
            (thread..runs).step_by(THREADS).map(differing).collect::<Vec<_>>()
        });
        let differences =
            differences.into_iter().flatten().filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        let describe = |&output: &usize| format!("{} of {runs} runs differ, in {}", differences.len(), outputs[output]);
        Ok(differences.first().map(describe))
    }
}
