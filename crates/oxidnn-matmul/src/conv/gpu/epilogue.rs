//! The host side of `indices.cuh` and `epilogue.cuh`, whose structs these mirror.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::source_file;

use crate::conv::correlation::{Correlation, Kind, View};
use oxidnn_ops::pointwise::activation;

static INDICES: SourceFile = source_file!("indices.cuh");
pub static SOURCE: SourceFile = source_file!("epilogue.cuh", INDICES, activation::SOURCE);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Strides {
    pub digit: [usize; 4],
    pub column: usize,
    pub group: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Operand {
    pub data: Address,
    pub strides: Strides,
}

impl Operand {
    /// `view` with its digits and its columns along the given axes.
    pub fn new(call: &Call, view: &View, digits: [usize; 4], columns: usize) -> Self {
        let strides = Strides { digit: digits.map(|axis| view.strides[axis]), column: view.strides[columns], group: 0 };
        Self { data: call.tensor(view.name), strides }
    }

    /// With pixels for digits and channels for columns.
    pub fn of_pixels(call: &Call, view: &View) -> Self {
        Self::new(call, view, [0, 2, 3, 4], 1)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Epilogue {
    /// The output, the scale, the bias and the residual.
    operands: [Operand; 4],
    limit: [i32; 4],
    alpha: f32,
    beta: f32,
    residual_scale: f32,
    activation: [f32; 3],
}

impl Epilogue {
    /// `digits` are the output's axes that number its rows.
    pub fn new(of: &Correlation, call: &Call, digits: [usize; 4]) -> Self {
        Self::with_columns(of, call, digits, column_axis(of))
    }

    /// Likewise, with the columns along another axis.
    pub fn with_columns(of: &Correlation, call: &Call, digits: [usize; 4], columns: usize) -> Self {
        let operand =
            |view: Option<View>| view.map(|view| Operand::new(call, &view, digits, columns)).unwrap_or_default();
        Self {
            operands: [Some(of.out), of.extras[0], of.extras[1], of.extras[2]].map(operand),
            limit: digits.map(|axis| of.out.shape[axis] as i32),
            alpha: call.scalars.float("alpha") as f32,
            beta: call.scalars.float("beta") as f32,
            residual_scale: call.scalars.float("residual_scale") as f32,
            activation: of.activation.with(call.scalars).parameters,
        }
    }
}

/// The output's axis that the columns run along.
pub fn column_axis(of: &Correlation) -> usize {
    usize::from(of.kind != Kind::Weights)
}

/// Whether the epilogue can finish `vector` columns at once, when they come in runs of `run`.
pub fn takes_vectors(of: &Correlation, run: usize, vector: usize) -> bool {
    [Some(of.out), of.extras[2]].iter().flatten().all(|view| view.has_vectors_of(column_axis(of), run, vector))
}

/// Adds the settings of both headers. `largest` is the kernel's largest count besides the tensors' spans. Unless it
/// `finishes`, it gets an empty epilogue, so that it is compiled once for all.
pub fn configure(kernel: Kernel, of: &Correlation, largest: usize, finishes: bool) -> Kernel {
    let views = [of.source, of.factor, of.out].into_iter().chain(of.extras.into_iter().flatten());
    // With room for what hangs over each edge.
    let wide = views.map(|view| view.span()).chain([largest]).any(|size| size >= (1 << 31) - (1 << 20));
    let [scale, bias, residual] = of.extras.map(|view| view.filter(|_| finishes).map(|view| view.dtype));
    kernel
        .number("KIND", of.kind as usize)
        .flag("WIDE", wide)
        .dtype("In", of.source.dtype)
        .dtype("Out", if finishes { of.out.dtype } else { of.source.dtype })
        .dtype("Scale", scale)
        .dtype("Bias", bias)
        .dtype("Residual", residual)
        .text("ACTIVATION", if finishes { of.activation.name() } else { "identity" })
        .starts_early()
}
