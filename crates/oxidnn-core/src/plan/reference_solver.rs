//! Running a reference as a plan.

use std::sync::Arc;

use super::candidate::Origin;
use super::reference::NAME;
use super::{Call, Candidate, Inputs, Operand, Problem, Solution};
use crate::Result;
use crate::cost::{CPU_CYCLE, Cost, CostTable};
use crate::device::{Device, Target};

pub(super) fn candidate(problem: &Arc<dyn Problem>, target: &Target) -> Candidate {
    let reference = Reference(problem.clone());
    let estimate_us = CostTable::of_cpu().microseconds(&reference.cost());
    Candidate::priced(NAME, 1000, Arc::new(reference), estimate_us, &Origin::new(problem.clone(), target))
}

/// Always on the host, and blocking.
struct Reference(Arc<dyn Problem>);

impl Solution for Reference {
    fn config(&self) -> String {
        "f64".into()
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(3.0 * self.0.work().flops)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let operands = self.0.operands();
        let outputs = || operands.iter().filter(|operand| operand.is_output());
        Device::ensure_host_room(outputs().map(|output| output.desc.len() * 8 + output.desc.span_bytes()).sum())?;
        // Every value is worked out before any is stored, since an output may be an input too.
        let values: Vec<_> = {
            // SAFETY: the caller vouches for the operands, and nothing is written in this block.
            let inputs = unsafe { Inputs::gather(&operands, call)? };
            let oracle = self.0.reference(&inputs);
            let evaluate = |Operand { name, desc, .. }: &Operand| {
                let value = |index| oracle(name, &desc.coordinates(index)[..desc.rank()]).value;
                call.pool().try_map_ranges(desc.len(), 256, |indices| crate::memory::collect(indices.map(value)))
            };
            outputs().map(evaluate).collect::<Result<_>>()?
        };
        for (Operand { name, desc, .. }, values) in outputs().zip(values) {
            let data = call.tensor(name);
            let size = desc.dtype().size();
            // Gaps may be another thread's, so only runs of elements are written.
            const LONGEST_RUN: usize = 1 << 16;
            let mut start = 0;
            let mut run = Vec::new();
            for (index, value) in values.into_iter().flatten().enumerate() {
                let offset = desc.offset(&desc.coordinates(index)) * size;
                if offset != start + run.len() || run.len() >= LONGEST_RUN {
                    // SAFETY: consecutive elements of an output.
                    unsafe { call.stream.upload(data.plus(start), &run)? };
                    start = offset;
                    run = Vec::new();
                }
                run.resize(offset - start + size, 0);
                desc.dtype().encode(value, &mut run[offset - start..]);
            }
            // SAFETY: likewise.
            unsafe { call.stream.upload(data.plus(start), &run)? };
        }
        Ok(())
    }
}
