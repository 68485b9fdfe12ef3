//! Two solutions, one after the other.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::cost::{Cost, CostTable};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Solution};

struct Sequence([Arc<dyn Solution>; 2]);

/// Each solution of either stage with the best of the other, and the best pair that needs no workspace.
pub fn in_sequence(
    first: Vec<Box<dyn Solution>>,
    second: Vec<Box<dyn Solution>>,
    costs: &CostTable,
) -> Vec<Box<dyn Solution>> {
    let stages = [first, second].map(|mut stage| {
        stage.sort_by_cached_key(|solution| costs.microseconds(&solution.cost()).to_bits());
        stage.into_iter().map(Arc::from).collect::<Vec<Arc<dyn Solution>>>()
    });
    let frugal = stages.each_ref().map(|stage| stage.iter().position(|it| it.workspace() == 0).unwrap_or(0));
    let mut pairs: Vec<_> = (0..stages[0].len()).map(|i| [i, 0]).chain((1..stages[1].len()).map(|i| [0, i])).collect();
    pairs.extend((!frugal.contains(&0)).then_some(frugal));
    let join =
        |[a, b]: [usize; 2]| Some(Box::new(Sequence([stages[0].get(a)?.clone(), stages[1].get(b)?.clone()])) as _);
    pairs.into_iter().filter_map(join).collect()
}

impl Solution for Sequence {
    fn config(&self) -> String {
        format!("{}+{}", self.0[0].config(), self.0[1].config())
    }

    fn cost(&self) -> Cost {
        self.0.iter().map(|stage| stage.cost()).sum()
    }

    fn workspace(&self) -> usize {
        self.0[0].workspace().max(self.0[1].workspace())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.0.iter().flat_map(|stage| stage.kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise; the stages use the workspace in turn.
        self.0.iter().try_for_each(|stage| unsafe { stage.run(call) })
    }
}
