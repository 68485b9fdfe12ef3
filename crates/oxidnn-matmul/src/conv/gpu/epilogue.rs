//! The host side of `indices.cuh` and `epilogue.cuh`, whose structs these mirror.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::source_file;
use oxidnn_ops::engines::activation;

use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::epilogue::PostTensor;
use crate::post_ops::{Entry, MOST_TENSORS, PostOp, blend_position};

static INDICES: SourceFile = source_file!("indices.cuh");
pub static SOURCE: SourceFile = source_file!("epilogue.cuh", INDICES, activation::SOURCE);

/// The axes of an image or a feature map that number its pixels: N, D, H and W.
pub const PIXEL_AXES: [usize; 4] = [0, 2, 3, 4];
/// The axes of a filter that number the elements of its window: the three taps, and then the channel.
pub const WINDOW_AXES: [usize; 4] = [2, 3, 4, 1];
/// From here on a kernel needs 64-bit indices. The margin is for tiles that hang over an edge.
const WIDE_FROM: usize = (1 << 31) - (1 << 20);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Strides {
    pub digit: [usize; 4],
    pub column: usize,
    pub group: usize,
}

/// A tensor as a matrix whose rows are numbered by four digits.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Operand {
    pub data: Address,
    pub strides: Strides,
}

impl Operand {
    /// Takes the digits and the columns along the given axes of `view`.
    pub fn new(call: &Call, view: &View, digit_axes: [usize; 4], column_axis: usize) -> Self {
        let digit = digit_axes.map(|axis| view.strides[axis]);
        let strides = Strides { digit, column: view.strides[column_axis], group: 0 };
        Self { data: call.tensor(view.name), strides }
    }

    /// Takes pixels for the rows and channels for the columns.
    pub fn of_pixels(call: &Call, view: &View) -> Self {
        Self::new(call, view, PIXEL_AXES, 1)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Epilogue {
    out: Operand,
    /// The post-ops' tensors, in their order.
    slots: [Operand; MOST_TENSORS],
    limit: [i32; 4],
    alpha: f32,
    beta: f32,
    residual_scale: f32,
    activation: [f32; 3],
}

impl Epilogue {
    /// `digit_axes` are the output's axes that number its rows.
    pub fn new(problem: &Correlation, call: &Call, digit_axes: [usize; 4]) -> Self {
        Self::with_columns(problem, call, digit_axes, n_axis(problem))
    }

    /// Like `new`, but the columns run along `column_axis` rather than along N.
    pub fn with_columns(problem: &Correlation, call: &Call, digit_axes: [usize; 4], column_axis: usize) -> Self {
        let operand = |view: View| Operand::new(call, &view, digit_axes, column_axis);
        let mut tensors = problem.epilogue.views().map(operand);
        Self {
            out: operand(problem.out),
            slots: std::array::from_fn(|_| tensors.next().unwrap_or_default()),
            limit: digit_axes.map(|axis| problem.out.shape[axis] as i32),
            alpha: call.scalars.float_or("alpha", 1.0) as f32,
            beta: call.scalars.float_or("beta", 0.0) as f32,
            residual_scale: call.scalars.float_or("residual_scale", 0.0) as f32,
            activation: problem.epilogue.mode().with(call.scalars).parameters,
        }
    }
}

/// The output's axis that the GEMM's N runs along.
pub fn n_axis(problem: &Correlation) -> usize {
    if problem.kind == Kind::Weights { 0 } else { 1 }
}

/// Whether the output's neighbours along M are closer in memory than those along N.
pub fn is_m_major(problem: &Correlation) -> bool {
    !problem.out.is_fastest(n_axis(problem))
}

/// Whether the epilogue can store `vector` columns at once, when they come in runs of `run`.
pub fn takes_vectors(problem: &Correlation, run: usize, vector: usize) -> bool {
    let has_vectors = |view: View| view.has_vectors_of(n_axis(problem), run, vector);
    has_vectors(problem.out) && problem.epilogue.streamed().all(has_vectors)
}

/// Adds the settings of both headers. `largest_index` is the kernel's largest count besides the tensors' spans. A
/// kernel that does not run the epilogue gets an empty one, so that it is compiled once for all epilogues.
pub fn configure(kernel: Kernel, problem: &Correlation, largest_index: usize, runs_epilogue: bool) -> Kernel {
    let mut largest = largest_index;
    for view in [problem.a, problem.b, problem.out].into_iter().chain(problem.epilogue.views()) {
        largest = largest.max(view.span());
    }
    let (coefficients, others) = if runs_epilogue { problem.epilogue.split_coefficients() } else { Default::default() };
    let coefficient_type = |op| Some(coefficients.iter().find(|entry| entry.0 == op)?.1?.view.dtype);
    kernel
        .number("KIND", problem.kind as usize)
        .flag("WIDE", largest >= WIDE_FROM)
        .dtype("In", problem.a.dtype)
        .dtype("InB", problem.b.dtype)
        .dtype("Out", if runs_epilogue { problem.out.dtype } else { problem.a.dtype })
        .dtype("Scale", coefficient_type(PostOp::Scale))
        .dtype("Bias", coefficient_type(PostOp::Bias))
        .text("POST_OPS", post_op_types(others, coefficients.len()))
        .text("ACTIVATION", if runs_epilogue { problem.epilogue.mode().name() } else { "identity" })
        .starts_early()
}

/// The value of `POST_OPS`, for post-ops whose tensors start at `first_slot`.
fn post_op_types(entries: &[Entry<PostTensor>], first_slot: usize) -> String {
    let mut slots = first_slot..;
    let as_type = |(op, tensor): &Entry<PostTensor>| {
        let Some((PostTensor { view, is_streamed }, slot)) = tensor.iter().zip(&mut slots).next() else {
            return format!("PostOp<Post::{}>", op.kind());
        };
        let extent = match view.strides[1] {
            _ if *is_streamed => "streamed",
            0 => "by_row",
            _ if view.is_by_channel() => "by_column",
            _ => "broadcast",
        };
        format!("PostOp<Post::{}, {slot}, {}, Extent::{extent}>", op.kind(), view.dtype.gpu_name())
    };
    let mut types = Vec::from_iter(entries.iter().map(as_type));
    types.insert(blend_position(entries), "PostOp<Post::blend>".into());
    types.join(", ")
}
