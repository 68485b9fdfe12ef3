//! Convolution's solvers.

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::plan::Family::{Direct, ImplicitGemm, Winograd};
use oxidnn_core::plan::{Decline, Op, Program, Solution, Solutions, Solver, Step, boxed};
use oxidnn_ops::prologue::ProloguePass;

use super::gpu::mma_sync;
use super::gpu::rewrites::{bf16x3, merge};
use super::gpu::sm90::Sm90;
use super::gpu::wave::WaveGemm;
use super::{ConvProblem, cpu, gpu};

/// The solvers whose kernels take prologues and reductions themselves.
const FUSED_SM90: u32 = 1041;
const FUSED_DEPTHWISE: u32 = 1042;

impl Op for ConvProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "igemm_sm90", gpu::sm90::solve).in_family(ImplicitGemm),
        Solver::gpu(1002, "igemm_sm80", mma_sync::solve).in_family(ImplicitGemm),
        Solver::gpu(1003, "igemm_portable", gpu::igemm_gather::solve_portable).in_family(ImplicitGemm),
        Solver::gpu(1010, "depthwise", gpu::depthwise::direct::solve).in_family(Direct),
        Solver::gpu(1011, "depthwise_sm90", gpu::depthwise::staged::solve_with_tma).in_family(Direct),
        Solver::gpu(1012, "merged_groups_sm90", merge::solve::<Sm90>).in_family(ImplicitGemm),
        Solver::gpu(1013, "thirds_sm90", bf16x3::solve::<Sm90>).in_family(ImplicitGemm),
        Solver::gpu(1014, "patches_sm90", gpu::sm90::patch::solve).in_family(ImplicitGemm),
        Solver::gpu(1015, "nine_taps_sm90", gpu::sm90::nine_taps::solve).in_family(ImplicitGemm),
        Solver::gpu(1016, "depthwise_planes", gpu::depthwise::planar::solve).in_family(Direct),
        Solver::gpu(1017, "igemm_wave", gpu::wave::solve).in_family(ImplicitGemm),
        Solver::gpu(1018, "merged_groups_wave", merge::solve::<WaveGemm>).in_family(ImplicitGemm),
        Solver::gpu(1019, "bf16x3_wave", bf16x3::solve::<WaveGemm>).in_family(ImplicitGemm),
        Solver::gpu(1026, "merged_groups_sm80", mma_sync::solve_merged_groups).in_family(ImplicitGemm),
        Solver::gpu(1027, "bf16x3_sm80", mma_sync::solve_bf16x3).in_family(ImplicitGemm),
        Solver::gpu(1028, "patches_sm80", mma_sync::patches::solve).in_family(ImplicitGemm),
        Solver::gpu(1029, "depthwise_sm80", gpu::depthwise::staged::solve_with_copies).in_family(Direct),
        Solver::gpu(1040, "narrow_groups", gpu::depthwise::narrow::solve).in_family(Direct),
        Solver::gpu(FUSED_SM90, "fused_sm90", gpu::sm90::fused::solve).in_family(ImplicitGemm),
        Solver::gpu(FUSED_DEPTHWISE, "fused_depthwise", gpu::depthwise::staged::solve_with_totals).in_family(Direct),
        Solver::cpu(1004, "igemm_cpu", cpu::igemm::solve).in_family(ImplicitGemm),
        Solver::cpu(1005, "igemm_cpu_weights", cpu::weights::solve_igemm).in_family(ImplicitGemm),
        Solver::cpu(1020, "depthwise_cpu", cpu::depthwise::solve).in_family(Direct),
        Solver::cpu(1021, "depthwise_cpu_weights", cpu::weights::solve_depthwise).in_family(Direct),
        Solver::cpu(1022, "winograd_cpu", cpu::winograd::solve).in_family(Winograd),
        Solver::cpu(1023, "winograd_cpu_weights", cpu::weights::solve_winograd).in_family(Winograd),
        Solver::cpu(1024, "planar_cpu", cpu::planar::solve).in_family(ImplicitGemm),
        Solver::cpu(1025, "dot_cpu", cpu::dot::solve).in_family(ImplicitGemm),
    ];

    /// Any other solver gets the problem without those, and they become passes before and after its solutions.
    fn solve_with(&self, solver: &Solver<Self>, target: &Target) -> Solutions {
        if [FUSED_SM90, FUSED_DEPTHWISE].contains(&solver.id()) {
            return solver.solve(self, target);
        }
        if let Ok(Some((pass, plain))) = self.after_prologue() {
            return after_pass(&pass, plain.solve_with(solver, target)?, target);
        }
        match self.reductions() {
            Some((reductions, plain)) => reductions.after(solver.solve(&plain, target)?, target),
            None => solver.solve(self, target),
        }
    }
}

/// Each of `solutions`, on an x that `pass` has written to the workspace.
fn after_pass(pass: &ProloguePass, solutions: Vec<Box<dyn Solution>>, target: &Target) -> Solutions {
    let fastest = pass.solve(target)?.into_iter().min_by_key(|it| target.costs().microseconds(&it.cost()).to_bits());
    let first: Arc<dyn Solution> = fastest.ok_or(Decline::Needs("a prologue that a kernel takes"))?.into();
    boxed(solutions.into_iter().map(Arc::<dyn Solution>::from).map(|main| {
        let mut program = Program::new(main.config());
        let x = program.allocate(pass.result().bytes());
        program.push(Step::new(first.clone()).tensor(ProloguePass::RESULT, x).inherit_operands());
        program.push(Step::new(main.clone()).tensor("x", x).inherit_operands());
        if main.packing().is_some() { program.packed_by(main) } else { program }
    }))
}

#[test]
fn every_solver_declares_its_family() {
    for solver in ConvProblem::SOLVERS {
        assert!(solver.family().is_some(), "solver {}", solver.id());
    }
}
