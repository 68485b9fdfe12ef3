//! Convolution's solvers.

use oxidnn_core::plan::{Op, Solver};

use super::{ConvProblem, cpu, gpu};

impl Op for ConvProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "igemm_sm90", gpu::sm90::solve),
        Solver::gpu(1002, "igemm_sm80", gpu::igemm_gather::solve_sm80),
        Solver::gpu(1003, "igemm_portable", gpu::igemm_gather::solve_portable),
        Solver::gpu(1010, "depthwise", gpu::depthwise::direct::solve),
        Solver::gpu(1011, "depthwise_sm90", gpu::depthwise::staged::solve),
        Solver::gpu(1012, "merged_groups_sm90", gpu::sm90::merge::solve),
        Solver::gpu(1013, "thirds_sm90", gpu::sm90::thirds::solve),
        Solver::gpu(1014, "patches_sm90", gpu::sm90::patch::solve),
        Solver::gpu(1015, "nine_taps_sm90", gpu::sm90::nine_taps::solve),
        Solver::gpu(1016, "depthwise_planes", gpu::depthwise::planar::solve),
        Solver::cpu(1004, "igemm_cpu", cpu::igemm::solve),
        Solver::cpu(1005, "igemm_cpu_weights", cpu::weights::solve_igemm),
        Solver::cpu(1020, "depthwise_cpu", cpu::depthwise::solve),
        Solver::cpu(1021, "depthwise_cpu_weights", cpu::weights::solve_depthwise),
        Solver::cpu(1022, "winograd_cpu", cpu::winograd::solve),
        Solver::cpu(1023, "winograd_cpu_weights", cpu::weights::solve_winograd),
    ];
}
