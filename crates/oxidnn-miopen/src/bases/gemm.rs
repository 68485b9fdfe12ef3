//! `gemm`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_matmul::gemm::Gemm;
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &Gemm, tensors: &Tensors, scalars: &Scalars) -> String {
    let dtype = tensors["a"].dtype();
    let mut line = Line::new("gemm", dtype);
    for name in ["a", "b", "c"] {
        line.tensor(format_args!("--{name}"), &tensors[name], dtype);
    }
    let tf32 = if problem.settings().allow_tf32 { " --tf32" } else { "" };
    line.scalars(scalars, &problem.scalars()).finish() + tf32
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::TensorDesc;
    use oxidnn_matmul::gemm::Gemm;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{WITH_ERROR, Wording};

    pub const BASE: Base = Base {
        name: "gemm",
        about: "Matrix products",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "gemm",
            empty: &["gemm -m 0", "gemm -m 5 -k 0 -n 7 -B 2", "gemm -b 0"],
            huge: &["gemmbfp16 -m 65544 -k 64 -n 32768"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "1", "there is only one pass").ignored(),
        integer("verify", 'V', "0", "1: compare with the reference"),
        integer("batch_count", 'b', "1", "Matrices in the batch"),
        integer("a_h", 'm', "256", "Rows of the product"),
        integer("a_w", 'k', "256", "Terms in each sum"),
        integer("b_w", 'n', "256", "Columns of the product"),
        integer("isColMajor", 'C', "0", "1: all three are stored column by column"),
        integer("transA", 'u', "0", "1: a is stored transposed"),
        integer("transB", 'v', "0", "1: b is stored transposed"),
        float("alpha", 'A', "1", "Multiplies the product"),
        float("beta", 'B', "0", "Adds this multiple of the old c"),
        integer("lda", ' ', "", "The leading dimension of a [default: packed]"),
        integer("ldb", ' ', "", "That of b"),
        integer("ldc", ' ', "", "That of c"),
        integer("stride_a", ' ', "", "The distance between the matrices of a [default: packed]"),
        integer("stride_b", ' ', "", "Between those of b"),
        integer("stride_c", ' ', "", "Between those of c"),
        text("a", ' ', "", "LENGTHS[,STRIDES][,TYPE][,alignN], in place of all that the flags above say of a"),
        text("b", ' ', "", "Likewise for b"),
        text("c", ' ', "", "Likewise for c"),
    ];

    const WORDING: Wording =
        Wording { name: "GEMM", timing: &["GPU Kernel Time Gemm Elapsed: {ms} ms"], success: WITH_ERROR };

    fn matrices(flags: &Flags, name: &str, [rows, columns]: [&str; 2], transposed: bool) -> Result<TensorDesc> {
        if flags.given(name) {
            return flags.tensor(name, flags.dtype);
        }
        let shape = [flags.at_least("batch_count", 0)?, flags.at_least(rows, 0)?, flags.at_least(columns, 0)?];
        let by_columns = transposed != flags.is_on("isColMajor");
        let (lines, length) = if by_columns { (shape[2], shape[1]) } else { (shape[1], shape[2]) };
        let or =
            |flag: String, least, default| if flags.given(&flag) { flags.at_least(&flag, least) } else { Ok(default) };
        let leading = or(format!("ld{name}"), length, length)?;
        let batch = or(format!("stride_{name}"), 0, lines.saturating_mul(leading))?;
        Ok(TensorDesc::strided(
            flags.dtype,
            &shape,
            &if by_columns { [batch, 1, leading] } else { [batch, leading, 1] },
        )?)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let a = matrices(flags, "a", ["a_h", "a_w"], flags.is_on("transA"))?;
        let b = matrices(flags, "b", ["a_w", "b_w"], flags.is_on("transB"))?;
        let c = matrices(flags, "c", ["a_h", "b_w"], false)?;
        Ok(Job::from_steps(vec![WORDING.step(flags, true, Gemm::new(&a, &b, &c, flags.switches.tf32)?)?]))
    }
}
