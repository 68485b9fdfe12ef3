//! Cutting a problem into tiles of features. `sweeps.cuh` explains the terms.

use oxidnn_core::tensor::{TensorDesc, VECTOR_BYTES};

use crate::norms::batch_norm::BatchNorm;

/// The most features in a tile. Mirrors `WIDEST` in `sweeps.cuh`.
const WIDEST: usize = 256;

/// An axis as (length, stride).
type Axis = (usize, usize);

#[derive(Clone, Copy)]
pub struct Tiling {
    /// Whether the kernel takes any strides, and ignores those below.
    pub is_strided: bool,
    /// A thread's columns.
    pub vector: usize,
    pub feature_stride: usize,
    /// Rows are on two axes.
    pub inner: Axis,
    pub outer_stride: usize,
    pub rows: usize,
    /// A power of two.
    pub width: usize,
    pub span: usize,
}

/// The given axes, fastest first, with those that continue each other merged.
fn merged(desc: &TensorDesc, axes: &[usize]) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for (length, stride) in axes.iter().rev().map(|&axis| (desc.shape()[axis], desc.strides()[axis])) {
        match merged.last_mut() {
            _ if length == 1 => {}
            Some(last) if last.0 * last.1 == stride => last.0 *= length,
            _ => merged.push((length, stride)),
        }
    }
    merged
}

impl Tiling {
    /// The tilings worth trying for blocks of `threads`: by the longest vectors that fit, else the one for any strides.
    pub fn all(problem: &BatchNorm, threads: usize) -> Vec<Self> {
        let longest = VECTOR_BYTES / problem.layer.x.dtype().size();
        let mut by_vectors = (0..=longest.ilog2()).rev().map(|power| Self::by_vectors(problem, 1 << power, threads));
        if let Some(tilings) = by_vectors.find(|tilings| !tilings.is_empty()) {
            return tilings;
        }
        let [features, values] = problem.walks(&problem.layer.x);
        let across = problem.values() == 1 || features.run_stride() < values.run_stride();
        let rows = problem.values();
        let width = if across { problem.features().next_power_of_two().min(32) } else { 1 };
        vec![Self {
            is_strided: true,
            vector: 1,
            feature_stride: 0,
            inner: (1, 0),
            outer_stride: 0,
            rows,
            width,
            span: 1,
        }]
    }

    fn by_vectors(problem: &BatchNorm, vector: usize, threads: usize) -> Vec<Self> {
        let x = &problem.layer.x;
        let axes = |desc: &_| [&problem.feature_axes, &problem.value_axes].map(|axes| merged(desc, axes));
        let is_aligned = |desc: &TensorDesc| desc.alignment() >= (vector * desc.dtype().size()).min(VECTOR_BYTES);
        let has_layout_of_x = |(_, desc): &(_, TensorDesc)| is_aligned(desc) && axes(desc) == axes(x);
        let [features, values] = axes(x);
        if !problem.tensors().iter().flatten().all(has_layout_of_x) || features.len() > 1 || values.len() > 2 {
            return Vec::new();
        }
        let (features, feature_stride) = features.first().copied().unwrap_or((1, 0));
        let [inner, outer] = [0, 1].map(|axis| values.get(axis).copied().unwrap_or((1, 0)));
        let tiling = |inner: Axis, width, span| Self {
            is_strided: false,
            vector,
            feature_stride,
            inner,
            outer_stride: outer.1,
            rows: inner.0 * outer.0,
            width,
            span,
        };
        let widths = (0..=WIDEST.ilog2()).map(|power| 1 << power).filter(|&width| width < 2 * features);
        let whole = |elements: usize| elements.is_multiple_of(vector);

        let mut tilings = Vec::new();
        if feature_stride == 1 && whole(features) && whole(inner.1) {
            let widths = widths.filter(|&width| (4 * vector).min(features) <= width && width <= 32 * vector);
            tilings.extend(widths.map(|width| tiling(inner, width, 1)));
        } else if inner.1 == 1 && whole(inner.0) && whole(feature_stride) {
            tilings.push(tiling((inner.0 / vector, vector), 1, vector));
        } else if inner.1 == 1 && feature_stride == inner.0 && whole(features * inner.0) {
            let fitting = widths.filter(|width| whole(width * inner.0) && width * inner.0 <= threads * vector);
            tilings.extend(fitting.take(3).map(|width| tiling((1, 0), width, inner.0)));
        }
        tilings.retain(|tiling| whole(outer.1) && tiling.rows < 1 << 30 && inner.1.max(outer.1) < 1 << 32);
        tilings
    }

    /// The threads across a tile.
    pub fn lanes(&self) -> usize {
        self.width * self.span / self.vector
    }
}
