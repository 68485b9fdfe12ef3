//! The implicit GEMMs for a pointwise problem that stands for a matrix product, where those differ from a convolution's.

use std::sync::Arc;

use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::Solution;
use oxidnn_core::tensor::DType;

use super::fallback::{Predicated, Scan, WithFallback};
use super::igemm_gather;
use super::mma_sync::MmaSync;
use super::rewrites::{MainLoop, Precision};
use super::sm90::{Sm90, fused};
use super::subnormals::VectorScan;
use super::wave::WaveGemm;
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::post_ops::PostOp;

/// Solutions with the names of their solvers.
pub type Named<S> = Vec<(&'static str, Box<S>)>;

fn on_fma_units(problem: &Correlation, gpu: &GpuInfo) -> Named<dyn Solution> {
    igemm_gather::portable(problem, gpu).into_iter().map(|it| ("igemm_portable", Box::new(it) as _)).collect()
}

fn configurations<Loop: MainLoop>(solver: &'static str, problem: &Correlation, gpu: &GpuInfo) -> Named<dyn Predicated> {
    let accepted = Loop::check(problem, Precision::AsStored, gpu);
    let found = accepted.and_then(|()| Loop::configurations(problem, Precision::AsStored, gpu)).unwrap_or_default();
    found.into_iter().map(|it| (solver, Box::new(it) as _)).collect()
}

fn on_matrix_units(problem: &Correlation, allow_tf32: bool, gpu: &GpuInfo) -> Named<dyn Predicated> {
    let mut found = Vec::new();
    if problem.a.dtype != DType::F32 || allow_tf32 {
        found.extend(configurations::<Sm90>("igemm_sm90", problem, gpu));
        found.extend(configurations::<MmaSync>("igemm_sm80", problem, gpu));
    }
    found.extend(configurations::<WaveGemm>("igemm_wave", problem, gpu));
    found
}

/// For a product from fp16 into fp32: the portable kernel, and those on tensor cores behind a scan for subnormal vectors.
pub fn subnormal_safe_candidates(conv: &ConvProblem, gpu: &GpuInfo) -> Named<dyn Solution> {
    let problem = Correlation::new(conv);
    let mut candidates = on_fma_units(&problem, gpu);
    if let (Some(scan), Ok(fallback)) = (VectorScan::new(&problem, gpu), igemm_gather::on_fma_units(&problem, gpu)) {
        let scan: Arc<dyn Scan> = Arc::new(scan);
        let fallback = Arc::new(fallback);
        for (solver, fast) in on_matrix_units(&problem, false, gpu) {
            candidates
                .push((solver, Box::new(WithFallback { scan: Some(scan.clone()), fast, fallback: fallback.clone() })));
        }
    }
    candidates
}

/// For a batch of products along the layer's depth and height, whose filters are `strides` apart.
pub fn batched_candidates(conv: &ConvProblem, strides: [usize; 2], gpu: &GpuInfo) -> Named<dyn Solution> {
    let mut problem = Correlation { is_batched: true, ..Correlation::new(conv) };
    problem.b.shape[2..4].copy_from_slice(&problem.a.shape[2..4]);
    problem.b.strides[2..4].copy_from_slice(&strides);
    let mut candidates = on_fma_units(&problem, gpu);
    // The scan for subnormal vectors has no batch axes.
    if (problem.a.dtype, problem.out.dtype) != (DType::F16, DType::F32) {
        candidates.extend(
            on_matrix_units(&problem, conv.layer.allow_tf32, gpu).into_iter().map(|(solver, it)| (solver, it as _)),
        );
    }
    candidates
}

/// For a product whose post-ops end with reductions: the kernels that take those as they store their output.
pub fn reducing_candidates(conv: &ConvProblem, gpu: &GpuInfo) -> Named<dyn Solution> {
    fused::solve(conv, gpu).unwrap_or_default().into_iter().map(|it| ("fused_sm90", it)).collect()
}

/// For a gated layer in one launch. `conv` is the values' half, with the gates' activation after its coefficients.
pub fn gated_candidates(conv: &ConvProblem, gpu: &GpuInfo) -> Named<dyn Solution> {
    let mut problem = Correlation { is_gated: true, ..Correlation::new(conv) };
    problem.b.shape[0] *= 2;
    let (_, others) = problem.epilogue.split_coefficients();
    let only_activates = others.iter().all(|(op, _)| matches!(op, PostOp::Activation(_)));
    let is_half = [problem.a, problem.out].iter().all(|view| view.dtype.size() == 2);
    if problem.kind != Kind::Forward || !only_activates || !is_half {
        return Vec::new();
    }
    let mut found = configurations::<Sm90>("igemm_sm90", &problem, gpu);
    found.retain(|(_, it)| it.workspace() == 0);
    found.into_iter().map(|(solver, it)| (solver, it as _)).collect()
}
