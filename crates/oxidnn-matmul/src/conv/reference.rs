//! The definition of a correct convolution: plain sums in f64, written from the layer's own settings.

use oxidnn_core::plan::{Expected, GpuReference, HasReference, HostCopy, Inputs, Oracle};
use oxidnn_core::tensor::{DType, HostView};
use oxidnn_ops::prologue::ProloguePass;

use super::correlation::{Correlation, Kind, digits};
use super::{AxisGeometry, ConvProblem};

impl HasReference for ConvProblem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }

    fn gpu_reference(&self) -> Option<Box<dyn GpuReference>> {
        let Correlation { a, b, .. } = Correlation::new(self);
        let is_plain = self.post_ops.is_usual() && self.prologue.is_empty() && a.dtype == b.dtype;
        is_plain.then(|| Box::new(super::gpu::Reference::new(self)) as _)
    }
}

/// Hopper's fp8 instructions keep 13 bits of a partial sum, and take 128 terms before those are carried into fp32. This
/// is what they may lose, as a share of a sum and of its terms' norm. One rounding to e4m3 loses eight times as much.
pub(crate) const FP8_TRUNCATION: f64 = 1.0 / 128.0;

/// How much more than an fp32 sum's slack the inputs' type allows.
pub(super) fn leniency(problem: &ConvProblem) -> f64 {
    // Tensor cores truncate as they accumulate, so their errors do not cancel.
    const TENSOR_CORES: f64 = 8.0;
    // Of the terms' root sum of squares. Rounding both factors to 11 bits gives a deviation a twelfth of this.
    const TF32: f64 = 1.0 / 256.0;
    let correlation = Correlation::new(problem);
    match correlation.a.dtype {
        DType::I8 => 0.0,
        DType::F16 | DType::BF16 => TENSOR_CORES,
        dtype if dtype.is_fp8() => FP8_TRUNCATION / Expected::sum(0.0, 1.0, correlation.terms().max(1)).slack,
        _ if problem.layer.allow_tf32 => {
            TENSOR_CORES + TF32 / Expected::sum(0.0, 1.0, correlation.terms().max(1)).slack
        }
        _ => 1.0,
    }
}

/// The position in the image of a tap of the filter at `position`, unless it is in the padding.
fn image_position(axis: &AxisGeometry, position: usize, tap: usize, length: usize) -> Option<usize> {
    (position * axis.stride + tap * axis.dilation).checked_sub(axis.pad_before).filter(|&at| at < length)
}

/// The position of the filter that puts `tap` on the image's element `at`, if there is one.
fn feature_position(axis: &AxisGeometry, at: usize, tap: usize, length: usize) -> Option<usize> {
    let distance = (at + axis.pad_before).checked_sub(tap * axis.dilation)?;
    Some(distance / axis.stride).filter(|&position| distance.is_multiple_of(axis.stride) && position < length)
}

struct Sums<'a> {
    roles: &'a Correlation,
    axes: [AxisGeometry; 3],
    source: HostView<'a>,
    factor: HostView<'a>,
}

impl Sums<'_> {
    /// An element of the feature map or of the image: a sum over taps and channels.
    fn over_window(&self, [n, column, d, h, w]: [usize; 5]) -> Expected {
        let Correlation { kind, a: source, b: factor, channels, gemm_n: columns, .. } = self.roles;
        let group = column / columns;
        let locate = if *kind == Kind::Forward { image_position } else { feature_position };
        let along = |axis: usize, at| {
            let found = move |tap| Some((tap, locate(&self.axes[axis], at, tap, source.shape[axis + 2])?));
            (0..factor.shape[axis + 2]).filter_map(found)
        };
        let mut sum = 0.0;
        let mut squares = 0.0;
        for (t, z) in along(0, d) {
            for (r, y) in along(1, h) {
                for (s, x) in along(2, w) {
                    let weights = match kind {
                        Kind::Forward => (factor.offset([column, 0, t, r, s]), factor.strides[1]),
                        _ => (factor.offset([group * channels, column % columns, t, r, s]), factor.strides[0]),
                    };
                    let values = (source.offset([n, group * channels, z, y, x]), source.strides[1]);
                    let run = self.source.dot(values, &self.factor, weights, *channels);
                    sum += run.0;
                    squares += run.1;
                }
            }
        }
        Expected::sum(sum, squares, self.roles.terms())
    }

    /// An element of the filter's gradient: a sum over the batch and the filter's positions.
    fn over_pixels(&self, [k, c, t, r, s]: [usize; 5]) -> Expected {
        let Correlation { a: image, b: feature, channels, gemm_n: columns, .. } = self.roles;
        let channel = k / columns * channels + c;
        let [batch, _, depth, height, width] = feature.shape;
        let locate =
            |axis: usize, position, tap| image_position(&self.axes[axis], position, tap, image.shape[axis + 2]);
        let mut inside = (0..width).filter_map(|q| Some((q, locate(2, q, s)?)));
        let Some((q, x)) = inside.next() else { return Expected::exactly(0.0) };
        let count = 1 + inside.count();

        let mut sum = 0.0;
        let mut squares = 0.0;
        for row in 0..batch * depth * height {
            let [_, n, o, p] = digits(row, [batch, depth, height]);
            if let (Some(z), Some(y)) = (locate(0, o, t), locate(1, p, r)) {
                let values = (image.offset([n, channel, z, y, x]), image.strides[4].wrapping_mul(self.axes[2].stride));
                let run =
                    self.source.dot(values, &self.factor, (feature.offset([n, k, o, p, q]), feature.strides[4]), count);
                sum += run.0;
                squares += run.1;
            }
        }
        Expected::sum(sum, squares, self.roles.terms())
    }
}

/// What a prologue makes of x. Rounding it may go either way near a tie, and each sum is allowed what that could change.
struct AfterPrologue {
    x: HostCopy,
    x_slack: HostCopy,
    w_magnitudes: HostCopy,
}

impl AfterPrologue {
    fn new(pass: &ProloguePass, inputs: &Inputs) -> Self {
        let desc = pass.result();
        let unrounded = pass.reference(inputs);
        let stored = |at: &[usize]| unrounded(ProloguePass::RESULT, at).stored(desc.dtype());
        let w = inputs.tensor("w");
        Self {
            x: HostCopy::from_fn(desc, |at| stored(at).value),
            x_slack: HostCopy::from_fn(desc, |at| Some(stored(at).slack).filter(|it| it.is_finite()).unwrap_or(0.0)),
            w_magnitudes: HostCopy::from_fn(w.desc(), |at| w.at(at).abs()),
        }
    }
}

fn oracle<'a>(problem: &'a ConvProblem, inputs: &'a Inputs) -> Oracle<'a> {
    let (roles, after_prologue) = match problem.after_prologue() {
        Ok(Some((pass, plain))) => (Correlation::new(&plain), Some(AfterPrologue::new(&pass, inputs))),
        _ => (Correlation::new(problem), None),
    };
    let given = [roles.a.name, roles.b.name].map(|name| inputs.tensor(name));
    // An empty operand may have other axes of any length, which the loops would walk in vain.
    let has_no_terms = roles.a.shape.contains(&0) || roles.b.shape.contains(&0);
    let leniency = leniency(problem);

    problem.post_ops.oracle(inputs, problem.output(), move |coordinates| {
        let mut at = [coordinates[0], coordinates[1], 0, 0, 0];
        at[7 - coordinates.len()..].copy_from_slice(&coordinates[2..]);
        let sum_of = |[source, factor]: [HostView; 2]| {
            let sums = Sums { roles: &roles, axes: problem.layer.axes, source, factor };
            match roles.kind {
                _ if has_no_terms => Expected::exactly(0.0),
                Kind::Weights => sums.over_pixels(at),
                _ => sums.over_window(at),
            }
        };
        let (sum, from_ties) = match &after_prologue {
            Some(it) => (sum_of([it.x.view(), given[1]]), sum_of([it.x_slack.view(), it.w_magnitudes.view()]).value),
            None => (sum_of(given), 0.0),
        };
        Expected { slack: sum.slack * leniency + from_ties, ..sum }
    })
}
