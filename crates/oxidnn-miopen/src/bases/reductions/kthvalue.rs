//! `kthvalue`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::DType;
use oxidnn_ops::reductions::kthvalue::{KthValue, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &KthValue, tensors: &Tensors, _: &Scalars) -> String {
    let Settings { axis, k } = problem.settings();
    let dtype = tensors["x"].dtype();
    let mut line = Line::new("kthvalue", dtype);
    line.tensor("-D", &tensors["x"], dtype).flag("-k", k).flag("-d", axis);
    line.tensor("--output", &tensors["y"], dtype).tensor("--indices", &tensors["indices"], DType::I64).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::DType;
    use oxidnn_ops::reductions::kthvalue::KthValue;
    use oxidnn_ops::reductions::reduce::reduced_shape;

    use crate::Result;
    use crate::driver::logged::{replace_flags, without_shape};
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, integer, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "kthvalue",
        about: "The k-th smallest element along an axis",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "kthvalue",
            empty: &["kthvalue -D 0x5"],
            huge: &["kthvaluebfp16 -D 524300x4096 -k 1000"],
        }],
        from_logger,
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "1", "there is only one pass").ignored(),
        text("dim-lengths", 'D', "256x4x2", "LENGTHS[,STRIDES][,alignN]"),
        integer("k", 'k', "1", "Which element, from 1"),
        integer("dim", 'd', "-1", "The axis"),
        integer("keep-dim", 'K', "0", "an axis of length 1 does not change the layout").ignored(),
        integer("is-contiguous", 'c', "1", "0: the first and the last axis change places in memory"),
        text("output", ' ', "", "LENGTHS[,STRIDES][,alignN], with the length 1 on the axis [default: packed]"),
        text("indices", ' ', "", "Likewise, and a type if not int64"),
    ];

    const WORDING: Wording = Wording {
        name: "Kthvalue",
        timing: &["GPU Kernel Time Kthvalue Fwd Elapsed: {ms:g} ms"],
        success: "{D} {name} Verifies OK on CPU reference ({error:g}< {limit:g})",
    };

    /// The logger writes `-T {lengths} -Si {strides}`.
    fn from_logger(words: &mut [String]) -> Vec<String> {
        let line = words.concat();
        let braced = |flag| Some(line.split_once(flag)?.1.split_once('}')?.0.trim_end_matches(',').replace(',', "x"));
        let Some(lengths) = braced("-T{") else { return without_shape(words, "dim-lengths") };
        let tensor = Vec::from_iter(std::iter::once(lengths).chain(braced("-Si{"))).join(",");
        replace_flags(words, "dim-lengths", &tensor);
        vec!["MIOpen logs neither k nor the axis of kthvalue: -k 1 -d -1 are assumed".into()]
    }

    fn build(flags: &Flags) -> Result<Job> {
        let x = flags.transposed_unless("is-contiguous", flags.tensor("dim-lengths", flags.dtype)?)?;
        let axis = flags.axis("dim", x.rank())?;
        let shape = reduced_shape(&x, &[axis])?;
        let y = flags.tensor_or("output", flags.dtype, &shape)?;
        let indices = flags.tensor_or("indices", DType::I64, &shape)?;
        Ok(Job::from_steps(vec![WORDING.step(
            flags,
            true,
            KthValue::new(&x, &y, &indices, axis, flags.at_least("k", 1)?)?,
        )?]))
    }
}
