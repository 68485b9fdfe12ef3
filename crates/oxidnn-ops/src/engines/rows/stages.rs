//! Two solutions, one after the other.

use std::sync::Arc;

use oxidnn_core::cost::CostTable;
use oxidnn_core::plan::{Program, Solution, Step};

/// Each solution of either stage with the best of the other, and the best pair that needs no workspace.
pub fn in_sequence(
    first: Vec<Box<dyn Solution>>,
    second: Vec<Box<dyn Solution>>,
    costs: &CostTable,
) -> Vec<Box<dyn Solution>> {
    let [first, second] = [first, second].map(|mut stage| {
        stage.sort_by_cached_key(|solution| costs.microseconds(&solution.cost()).to_bits());
        stage.into_iter().map(Arc::from).collect::<Vec<Arc<dyn Solution>>>()
    });
    let mut pairs = Vec::from_iter((0..first.len()).map(|index| [index, 0]));
    pairs.extend((1..second.len()).map(|index| [0, index]));
    let without_workspace = [&first, &second].map(|stage| stage.iter().position(|it| it.workspace() == 0).unwrap_or(0));
    if !without_workspace.contains(&0) {
        pairs.push(without_workspace);
    }

    let join = |[i, j]: [usize; 2]| {
        let stages = [first.get(i)?, second.get(j)?];
        let mut program = Program::new(format!("{}+{}", stages[0].config(), stages[1].config()));
        for stage in stages {
            program.push(Step::new(stage.clone()).inherit_operands());
        }
        Some(Box::new(program) as _)
    };
    pairs.into_iter().filter_map(join).collect()
}
