//! The shapes of a pooling, checked once, and its two passes.

use oxidnn_core::plan::{Access, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, require};

use super::axis::Axis;
use super::{IndexMode, PoolMode, Window, cpu, gpu};

/// Kernels count taps and name elements in an `i32`.
const MOST_NAMES: usize = i32::MAX as usize;

/// An input and an output that fit each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    pub(super) x: TensorDesc,
    pub(super) y: TensorDesc,
    pub(super) mode: PoolMode,
    /// Depth, height and width. The axes that the tensors lack come first.
    pub(super) axes: [Axis; 3],
    pub(super) indices: Option<(TensorDesc, IndexMode)>,
}

/// What messages call the spatial axes of `x`.
pub(super) fn axis_names(x: &TensorDesc) -> Result<&'static [&'static str]> {
    require((3..=5).contains(&x.rank()), "the input's rank", "3, 4 or 5 (batch, channels, spatial axes)", x.rank())?;
    Ok(&["depth", "height", "width"][5 - x.rank()..])
}

impl Pooling {
    /// `y` says how many positions each window takes. With no windows, the pooling is adaptive.
    pub fn new(x: &TensorDesc, y: &TensorDesc, mode: PoolMode, windows: &[Window]) -> Result<Self> {
        let names = axis_names(x)?;
        require(x.dtype().is_common_float(), "the input's type", "fp32, fp16 or bf16", x.dtype())?;
        require(y.dtype() == x.dtype(), "the output's type", format_args!("the input's, {}", x.dtype()), y.dtype())?;
        let fits = y.rank() == x.rank() && y.shape()[..2] == x.shape()[..2];
        let expected = format_args!("of the rank, the batch and the channels of the input's, {}", Dims(x.shape()));
        require(fits, "the output's shape", expected, Dims(y.shape()))?;
        let mut axes = [Axis::IDLE; 3];
        for (i, name) in names.iter().enumerate() {
            axes[3 - names.len() + i] = Axis::new(name, x.shape()[i + 2], y.shape()[i + 2], windows.get(i).copied())?;
        }
        let pooling = Self { x: *x, y: *y, mode, axes, indices: None };
        require(pooling.taps() < MOST_NAMES, "a window's taps", "below 2^31", pooling.taps()).map(|()| pooling)
    }

    /// The same pooling with other strides for its output.
    pub fn with_output(self, y: &TensorDesc) -> Result<Self> {
        require(y.shape() == self.y.shape(), "the output's shape", Dims(self.y.shape()), Dims(y.shape()))?;
        require(y.dtype() == self.y.dtype(), "the output's type", self.y.dtype(), y.dtype())?;
        Ok(Self { y: *y, ..self })
    }

    /// A maximum that also records where it was found.
    pub fn with_indices(self, indices: &TensorDesc, mode: IndexMode) -> Result<Self> {
        require(self.mode == PoolMode::Max, "the mode of a pooling with indices", PoolMode::Max, self.mode)?;
        let shape = indices.shape();
        require(shape == self.y.shape(), "the shape of the indices", Dims(self.y.shape()), Dims(shape))?;
        // All ones, which marks an empty window, must name no element.
        let most = match indices.dtype() {
            DType::U8 => u8::MAX.into(),
            DType::U16 => u16::MAX.into(),
            DType::U32 | DType::U64 | DType::I32 | DType::I64 => MOST_NAMES,
            other => return Err(invalid("the type of the indices", "unsigned, int32 or int64", other)),
        };
        let name = format_args!("the elements of the {mode} that {} indices point into", indices.dtype());
        require(self.names(mode) <= most, name, format_args!("at most {most}"), self.names(mode))?;
        Ok(Self { indices: Some((*indices, mode)), ..self })
    }

    /// The output, or its gradient.
    pub fn y(&self) -> &TensorDesc {
        &self.y
    }

    /// How many elements an index tells apart.
    pub fn names(&self, mode: IndexMode) -> usize {
        if mode == IndexMode::Image { self.x.shape()[2..].iter().product() } else { self.taps() }
    }

    /// The taps of the largest window.
    pub(super) fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| taps.saturating_mul(axis.window.size))
    }

    pub(super) fn names_by_image(&self) -> bool {
        matches!(self.indices, Some((_, IndexMode::Image)))
    }

    /// What a step along an axis adds to an index: a step of one tap, or of one element in image mode.
    pub(super) fn name_pitches(&self) -> [usize; 3] {
        let [_, height, width] =
            self.axes.map(|axis| if self.names_by_image() { axis.input } else { axis.window.size });
        [height * width, width, 1]
    }

    /// The strides of x, y and the indices, each along the batch, channels, depth, height and width.
    pub(super) fn strides(&self) -> [[usize; 5]; 3] {
        [self.x, self.y, self.indices.map_or(self.y, |(desc, _)| desc)].map(|desc| {
            let mut strides = [desc.strides()[0], desc.strides()[1], 0, 0, 0];
            strides[7 - desc.rank()..].copy_from_slice(&desc.strides()[2..]);
            strides
        })
    }

    /// Whether neighbouring channels of x are closer together than the elements of a row.
    pub(super) fn channels_are_fastest(&self) -> bool {
        let [[_, channel, .., column], ..] = self.strides();
        self.x.shape()[1] > 1 && channel < column
    }
}

/// One pass of a pooling.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolProblem {
    pub(super) pooling: Pooling,
    pub(super) backward: bool,
}

impl PoolProblem {
    /// `y`, and `indices` if they were asked for, from `x`.
    pub fn forward(pooling: Pooling) -> Self {
        Self { pooling, backward: false }
    }

    /// `dx` from `dy`, and for a maximum from `indices`.
    pub fn backward(pooling: Pooling) -> Result<Self> {
        let known = pooling.mode != PoolMode::Max || pooling.indices.is_some();
        require(known, "the indices", "given for the gradient of a maximum, as the forward pass wrote them", "none")?;
        Ok(Self { pooling, backward: true })
    }

    /// What this pass calls x and y.
    pub(super) fn names(&self) -> [&'static str; 2] {
        if self.backward { ["dx", "dy"] } else { ["x", "y"] }
    }
}

impl Op for PoolProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "pool_strips", gpu::strips::solve),
        Solver::gpu(1002, "pool_windows", gpu::windows::solve),
        Solver::cpu(1003, "pool_cpu_rows", cpu::rows::solve),
        Solver::cpu(1004, "pool_cpu_channels", cpu::channels::solve),
        Solver::cpu(1005, "pool_cpu_means", cpu::means::solve),
        Solver::cpu(1006, "pool_cpu_maxima", cpu::maxima::solve),
        Solver::cpu(1008, "pool_cpu_plane_maxima", cpu::plane_maxima::solve),
        Solver::gpu(1007, "pool_reduction", gpu::reduction::solve),
    ];
}

impl Problem for PoolProblem {
    fn operands(&self) -> Vec<Operand> {
        let pooling = &self.pooling;
        let [x, y] = self.names();
        let (image, pooled) = if self.backward { (Access::Write, Access::Read) } else { (Access::Read, Access::Write) };
        let indices = pooling.indices.map(|(desc, mode)| {
            Operand::new("indices", &desc, pooled).filled(Fill::integers(0, pooling.names(mode) as i32 - 1))
        });
        [Operand::new(x, &pooling.x, image), Operand::new(y, &pooling.y, pooled)].into_iter().chain(indices).collect()
    }

    fn work(&self) -> Work {
        let bytes: usize = self.operands().iter().map(|operand| operand.desc.bytes()).sum();
        Work { flops: self.pooling.y.len() as f64 * self.pooling.taps() as f64, bytes: bytes as f64 }
    }
}
