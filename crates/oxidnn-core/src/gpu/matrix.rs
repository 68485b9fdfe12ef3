//! Matrix instructions as data: their shapes, their types, and which thread holds which element.

use std::fmt;

use crate::tensor::DType;

/// The sizes of `C (M x N) += A (M x K) * B (K x N)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C.
    pub n: usize,
    /// The columns of A, and the rows of B.
    pub k: usize,
}

impl MatrixShape {
    /// The shape of the warp-level instruction for 16-bit inputs that the tuned kernels use.
    pub const M16N8K16: Self = Self { m: 16, n: 8, k: 16 };
}

impl fmt::Display for MatrixShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m{}n{}k{}", self.m, self.n, self.k)
    }
}

/// One instruction that multiplies matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixInstruction {
    /// The vendor's name for its family.
    pub name: &'static str,
    /// Its smallest shape.
    pub shape: MatrixShape,
    /// It also comes with N at any multiple of `shape.n` up to this.
    pub max_n: usize,
    /// The types that A and B may both have.
    pub inputs: &'static [DType],
    /// Whether it keeps only 10 bits of an fp32 input's mantissa.
    pub is_tf32: bool,
    /// Whether it takes subnormal inputs for zeros.
    pub flushes_subnormals: bool,
    /// The type of C.
    pub accumulator: DType,
    /// The layout of A, if it can be in registers.
    pub a: Option<FragmentLayout>,
    /// The layout of B, if it can be in registers.
    pub b: Option<FragmentLayout>,
    /// The layout of the accumulators.
    pub c: FragmentLayout,
}

impl MatrixInstruction {
    /// Whether it comes in this shape for inputs of this type.
    pub fn computes(&self, shape: MatrixShape, input: DType) -> bool {
        let has_n = shape.n.is_multiple_of(self.shape.n) && (1..=self.max_n).contains(&shape.n);
        has_n && shape.m == self.shape.m && shape.k == self.shape.k && self.inputs.contains(&input)
    }
}

/// One digit of a thread's or a value's index, and how far a step of that digit moves in the matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// The digit's base.
    pub size: usize,
    /// The step in rows.
    pub rows: usize,
    /// The step in columns.
    pub columns: usize,
}

impl Mode {
    /// `size` positions that are `rows` rows apart.
    pub const fn down(size: usize, rows: usize) -> Self {
        Self { size, rows, columns: 0 }
    }

    /// `size` positions that are `columns` columns apart.
    pub const fn across(size: usize, columns: usize) -> Self {
        Self { size, rows: 0, columns }
    }
}

/// How a matrix is spread over the registers of the threads that execute an instruction: a thread-value layout, as in
/// CuTe. The least significant digit comes first, and a step of zero means that threads hold copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FragmentLayout {
    /// The digits of the thread's index.
    pub threads: &'static [Mode],
    /// The digits of the index into a thread's fragment, at the largest N. A smaller N takes the first values.
    pub values: &'static [Mode],
}

impl FragmentLayout {
    /// The threads that share the matrix.
    pub fn thread_count(&self) -> usize {
        self.threads.iter().map(|mode| mode.size).product()
    }

    /// The elements that each thread holds.
    pub fn value_count(&self) -> usize {
        self.values.iter().map(|mode| mode.size).product()
    }

    /// The row and column of element `value` of a thread's fragment.
    pub fn position(&self, thread: usize, value: usize) -> (usize, usize) {
        let mut row = 0;
        let mut column = 0;
        for (mut index, modes) in [(thread, self.threads), (value, self.values)] {
            for mode in modes {
                row += index % mode.size * mode.rows;
                column += index % mode.size * mode.columns;
                index /= mode.size;
            }
        }
        (row, column)
    }
}
