//! `gemm`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_matmul::gemm::{Gemm, Pass};
use oxidnn_ops::registration::{Registered, Tensors};

use super::post_ops;
use crate::line::Line;

pub fn print(problem: &Gemm, tensors: &Tensors, scalars: &Scalars) -> String {
    let settings = problem.settings();
    let descs = ["a", "b", "c"].map(|name| tensors[name]);
    let written = settings.pass.written();
    let input = descs[(written + 1) % 3].dtype();
    let mut line = Line::new("gemm", input);
    for (flag, desc) in ["--a", "--b", "--c"].into_iter().zip(&descs) {
        line.tensor(flag, desc, input);
    }
    post_ops::print(&mut line, problem.post_ops(), descs[written].dtype());
    line.unless_default("--pass", settings.pass, Pass::Forward);
    line.scalars(scalars, &problem.scalars()).finish() + if settings.allow_tf32 { " --tf32" } else { "" }
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_matmul::gemm::{Gemm, Pass};
    use oxidnn_matmul::post_ops::PostOps;

    use crate::Result;
    use crate::bases::post_ops::parse as post_ops;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{WITH_ERROR, Wording};

    pub const BASE: Base = Base {
        name: "gemm",
        about: "Matrix products",
        syntax: Syntax::Coded(&[FLAGS, post_ops::FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "gemm",
            empty: &["gemm -m 0", "gemm -m 5 -k 0 -n 7 -B 2", "gemm -b 0"],
            huge: &["gemmbfp16 -m 65544 -k 64 -n 32768"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "1", "--pass chooses one").ignored(),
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
        text("pass", ' ', "forward", "forward, backward_a or backward_b"),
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

    fn matrices(
        flags: &Flags,
        name: &str,
        dtype: DType,
        [rows, columns]: [&str; 2],
        transposed: bool,
    ) -> Result<TensorDesc> {
        if flags.given(name) {
            return flags.tensor(name, dtype);
        }
        let shape = [flags.at_least("batch_count", 0)?, flags.at_least(rows, 0)?, flags.at_least(columns, 0)?];
        let by_columns = transposed != flags.is_on("isColMajor");
        let (lines, length) = if by_columns { (shape[2], shape[1]) } else { (shape[1], shape[2]) };
        let or =
            |flag: String, least, default| if flags.given(&flag) { flags.at_least(&flag, least) } else { Ok(default) };
        let leading = or(format!("ld{name}"), length, length)?;
        let batch = or(format!("stride_{name}"), 0, lines.saturating_mul(leading))?;
        Ok(TensorDesc::strided(dtype, &shape, &if by_columns { [batch, 1, leading] } else { [batch, leading, 1] })?)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let pass = flags.named("pass")?.unwrap_or(Pass::Forward);
        let written = post_ops::written_type(flags)?;
        // A whole tensor has the suffix's type unless it names one.
        let dtype = |index: usize| {
            let is_whole = flags.given(["a", "b", "c"][index]) && !flags.given("out_type");
            if index == pass.written() && !is_whole { written } else { flags.dtype }
        };
        let a = matrices(flags, "a", dtype(0), ["a_h", "a_w"], flags.is_on("transA"))?;
        let b = matrices(flags, "b", dtype(1), ["a_w", "b_w"], flags.is_on("transB"))?;
        let plain = Gemm::default_output(&a, &b, &PostOps::NONE)?.with_dtype(dtype(2))?;
        let takes_flags =
            !(flags.given("a") && flags.given("b")) || ["c", "ldc", "stride_c", "a_h"].iter().any(|it| flags.given(it));
        let c = if takes_flags { matrices(flags, "c", dtype(2), ["a_h", "b_w"], false)? } else { plain };
        let sums = if c.shape() == plain.shape() { c } else { plain.with_dtype(c.dtype())? };
        let list = post_ops::post_ops(flags, &sums, sums.rank() - 1)?;
        let is_halved = list.gate().is_some() && !flags.given("c");
        let c = if is_halved { Gemm::default_output(&a, &b, &list)?.with_dtype(c.dtype())? } else { c };
        let problem = Gemm::new(pass, [a, b, c], list, flags.switches.tf32)?;
        Ok(Job::from_steps(vec![WORDING.named_step(flags, pass.name(), problem)?]))
    }
}
