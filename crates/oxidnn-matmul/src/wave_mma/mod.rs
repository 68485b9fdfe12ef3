//! The matrix instructions that one wave executes on its registers, which are WMMA, MFMA and mma.sync: which of a target's a kernel uses, and
//! how it learns their layouts.

use oxidnn_core::gpu::{FragmentLayout, GpuInfo, Kernel, MatrixInstruction, MatrixShape, Mode, SourceFile};
use oxidnn_core::plan::Decline;
use oxidnn_core::source_file;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};

pub static FRAGMENT: SourceFile = source_file!("fragment.cuh");

/// The M and the N of the instructions that are used.
pub const SIDE: usize = 16;

/// An instruction that one wave executes on registers, for operands of one type.
#[derive(Clone, Copy)]
pub struct Instruction {
    /// The operands' type in shared memory.
    pub loaded: DType,
    /// The type that the instruction takes.
    pub input: DType,
    /// The layouts of A, of B and of C.
    layouts: [FragmentLayout; 3],
}

impl Instruction {
    /// The instruction that multiplies `loaded` without rounding or flushing its elements.
    ///
    /// CDNA 2's 16-bit instructions take subnormal inputs for zeros, which in fp16 is all below 6e-5, and so much of a
    /// typical gradient. There the elements are widened for the fp32 instruction instead.
    pub fn exact(loaded: DType, gpu: &GpuInfo) -> Result<Self, Decline> {
        let deepest = |input| Self::deepest(loaded, input, false, gpu);
        let widened = || deepest(DType::F32).filter(|_| loaded.is_common_float());
        deepest(loaded).or_else(widened).ok_or_else(|| Decline::MatrixInstruction {
            shape: MatrixShape { m: SIDE, n: SIDE, k: if loaded == DType::F32 { 4 } else { 16 } },
            input: loaded,
            architecture: gpu.architecture.name.clone(),
        })
    }

    /// The instruction that multiplies `loaded` and takes its subnormal values for zeros, if there is one.
    pub fn flushing(loaded: DType, gpu: &GpuInfo) -> Option<Self> {
        Self::deepest(loaded, loaded, true, gpu)
    }

    /// The instruction from which products of 16 x 16 x 16 are made: mma.sync too, which takes two for each.
    ///
    /// It may flush bf16's subnormal numbers, but not fp16's, which are as large as many of a softmax's weights.
    #[cfg(feature = "attention")]
    pub fn for_tiles_of_16(input: DType, gpu: &GpuInfo) -> Result<Self, Decline> {
        let shape = MatrixShape { m: SIDE, n: SIDE, k: SIDE };
        let instruction = [shape, MatrixShape::M16N8K16].into_iter().find_map(|it| gpu.matrix_instruction(it, input));
        let Some(&MatrixInstruction { a: Some(a), b: Some(b), c, flushes_subnormals, .. }) = instruction else {
            return Err(Decline::MatrixInstruction { shape, input, architecture: gpu.architecture.name.clone() });
        };
        Decline::unless(
            !flushes_subnormals || input == DType::BF16,
            "matrix cores that keep fp16's subnormal numbers",
        )?;
        Ok(Self { loaded: input, input, layouts: [a, b, c] })
    }

    /// The deepest `mma.sync` for this type. It takes fp32 for TF32.
    pub fn mma_sync(input: DType, gpu: &GpuInfo) -> Result<Self, Decline> {
        let instructions = gpu.architecture.matrix_instructions.iter().copied();
        let suiting = instructions.filter(|it| it.max_n == MatrixShape::M16N8K16.n && it.inputs.contains(&input));
        let Some(&MatrixInstruction { a: Some(a), b: Some(b), c, .. }) = suiting.max_by_key(|it| it.shape.k) else {
            let shape = MatrixShape { k: 2 * VECTOR_BYTES / input.size(), ..MatrixShape::M16N8K16 };
            return Err(Decline::MatrixInstruction { shape, input, architecture: gpu.architecture.name.clone() });
        };
        Ok(Self { loaded: input, input, layouts: [a, b, c] })
    }

    fn deepest(loaded: DType, input: DType, flushes_subnormals: bool, gpu: &GpuInfo) -> Option<Self> {
        let suits = |it: &&MatrixInstruction| {
            let is_square = it.shape.m == SIDE && it.shape.n == SIDE;
            is_square && it.inputs.contains(&input) && !it.is_tf32 && it.flushes_subnormals == flushes_subnormals
        };
        let instructions = gpu.architecture.matrix_instructions.iter().copied();
        let instruction = instructions.filter(suits).max_by_key(|it| it.shape.k)?;
        Some(Self { loaded, input, layouts: [instruction.a?, instruction.b?, instruction.c] })
    }

    /// Whether the elements are widened on their way to the instruction.
    pub fn widens(&self) -> bool {
        self.input != self.loaded
    }

    /// Its K.
    pub fn k(&self) -> usize {
        along_columns(self.layouts[0].threads) * along_columns(self.layouts[0].values)
    }

    /// The bytes along K that one lane reads of a row for a slice; see `wave_main_loop.cuh`.
    fn lane_bytes(&self) -> usize {
        (along_columns(self.layouts[0].values) * self.loaded.size()).max(VECTOR_BYTES)
    }

    /// The bytes along K of a slice.
    pub fn slice_bytes(&self) -> usize {
        self.lane_bytes() * along_columns(self.layouts[0].threads)
    }

    /// How many lanes hold each element of an operand.
    pub fn copies(&self) -> usize {
        self.layouts[0].threads.iter().filter(|mode| mode.rows + mode.columns == 0).map(|mode| mode.size).product()
    }

    /// Adds the instruction's settings of `fragment.cuh`.
    pub fn configure(&self, kernel: Kernel) -> Kernel {
        let [a, b, c] = self.layouts;
        kernel
            .dtype("MmaIn", self.input)
            .text("A_LAYOUT", layout_type(a, false))
            .text("B_LAYOUT", layout_type(b, true))
            .text("C_LAYOUT", layout_type(c, false))
    }
}

/// How many different columns some digits reach.
fn along_columns(modes: &[Mode]) -> usize {
    modes.iter().filter(|mode| mode.columns > 0).map(|mode| mode.size).product()
}

/// A layout, or its transpose, as a type of `fragment.cuh`.
fn layout_type(layout: FragmentLayout, transposed: bool) -> String {
    let mode = |&Mode { size, rows, columns }: &Mode| {
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        format!("LayoutMode<{size},{rows},{columns}>")
    };
    let [lanes, values] = [layout.threads, layout.values].map(|modes| Vec::from_iter(modes.iter().map(mode)).join(","));
    format!("FragmentLayout<LayoutModes<{lanes}>,LayoutModes<{values}>>")
}
