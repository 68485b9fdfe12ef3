//! `reduce`, and the bases that are cases of it: `reducecalculation`, `reduceextreme`, `sum` and `argmax`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::DType;
use oxidnn_ops::reductions::reduce::{NanMode, Reduce, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &Reduce, tensors: &Tensors, scalars: &Scalars) -> String {
    let Settings { op, nans, .. } = problem.settings();
    let dtype = tensors["x"].dtype();
    let mut line = Line::new("reduce", dtype);
    line.tensor("--input", &tensors["x"], dtype).flag("-O", op as u8);
    if op.is_extreme() {
        line.flag("-N", u8::from(nans == NanMode::Propagate));
    } else {
        line.switch("--ignore_nan", nans == NanMode::Ignore);
    }
    line.optional_tensor("--output", tensors.exactly("y"), dtype);
    line.optional_tensor("--indices", tensors.exactly("indices"), DType::I32);
    line.scalars(scalars, &problem.scalars()).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::reductions::reduce::{NanMode, Reduce, ReduceOp, reduced_shape};

    use crate::Result;
    use crate::driver::logged::{gather_shape, rename, without_shape};
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};

    pub const REDUCE: Base = Base {
        name: "reduce",
        about: "Reductions over several axes",
        syntax: Syntax::Coded(&[REDUCE_FLAGS, FORWARD_ONLY], reduce),
        edge_cases: &[EdgeCases {
            op: "reduce",
            empty: &["reduce -D 0,3 -R 0 -O 5", "reduce -D 0,3 -R 1 -O 3 -I 1"],
            huge: &["reducebfp16 -D 524300,4096 -R 1 -O 3 -I 1"],
        }],
        from_logger: |_| Vec::new(),
    };

    pub const CALCULATION: Base = Base {
        name: "reducecalculation",
        about: "A sum or a product along one axis",
        syntax: Syntax::Coded(&[CALCULATION_FLAGS, FORWARD_ONLY], |flags| calculation(flags, &[])),
        edge_cases: &[],
        from_logger: |words| {
            rename(words, "-n", "-N");
            without_shape(words, "input")
        },
    };

    pub const EXTREME: Base = Base {
        name: "reduceextreme",
        about: "The smallest or largest element along one axis",
        syntax: Syntax::Coded(&[EXTREME_FLAGS, FORWARD_ONLY], |flags| extreme(flags, &[])),
        edge_cases: &[],
        from_logger: |words| {
            rename(words, "-input", "--input");
            Vec::new()
        },
    };

    pub const SUM: Base = Base {
        name: "sum",
        about: "reducecalculation, as ROCm 6.1 and 6.2 name it",
        syntax: Syntax::Coded(&[SUM_AXES, CALCULATION_FLAGS, FORWARD_ONLY], |flags| calculation(flags, SUM_AXES)),
        edge_cases: &[],
        from_logger: |words| {
            // The logger writes -n twice: first for the batch size, and then for -N.
            if let Some(second) = words.iter_mut().filter(|word| *word == "-n").nth(1) {
                *second = "-N".into();
            }
            gather_shape(words, "--input");
            vec!["MIOpen does not log the axis of sum: -R 1 is assumed".into()]
        },
    };

    pub const ARGMAX: Base = Base {
        name: "argmax",
        about: "reduceextreme -O 2, as ROCm 6.1 names it",
        syntax: Syntax::Coded(
            &[ARGMAX_AXES, &[integer("ReduceExtremeOp", 'O', "2", EXTREME_OPS)], EXTREME_FLAGS, FORWARD_ONLY],
            |flags| extreme(flags, ARGMAX_AXES),
        ),
        edge_cases: &[],
        from_logger: |words| {
            gather_shape(words, "--input");
            vec!["MIOpen does not log the axis of argmax: -R 0 is assumed".into()]
        },
    };

    const SUM_AXES: &[Flag] = &axes("256", "4", "8732");
    const ARGMAX_AXES: &[Flag] = &axes("21", "500", "375");

    /// A flag for each axis, with these defaults.
    const fn axes(batch: &'static str, channels: &'static str, width: &'static str) -> [Flag; 5] {
        [
            integer("batchsize", 'n', batch, "Batch size; this flag and the next four stand in place of --input"),
            integer("in_channels", 'c', channels, "Channels; 0 for none"),
            integer("in_d", 'D', "0", "Depth; 0 for none"),
            integer("in_h", 'H', "0", "Height; 0 for none"),
            integer("in_w", 'W', width, "Width; 0 for none"),
        ]
    }

    const EXTREME_OPS: &str = "1 argmin, 2 argmax, 3 min, 4 max";

    const FORWARD_ONLY: &[Flag] = &[integer("forw", 'F', "1", "there is only one pass").ignored()];

    const REDUCE_FLAGS: &[Flag] = &[
        text("DimLengths", 'D', "100,60,16,240", "The input's lengths"),
        text("DimsToReduce", 'R', "0,2", "The reduced axes"),
        integer(
            "ReduceOp",
            'O',
            "0",
            "0 sum, 1 product, 2 min, 3 max, 4 max of magnitudes, 5 mean, 6 L1 norm, 7 L2 norm",
        ),
        integer("CompType", 'C', "1", "sums are always at least fp32, and fp64 for fp64").ignored(),
        integer("NanPropagation", 'N', "0", "For the extremes: 1 lets a NaN win, 0 skips it"),
        integer("IndicesUsed", 'I', "0", "1: an extreme also says where it occurs"),
        float("alpha", 'A', "1", "Multiplies the result"),
        float("beta", 'B', "0", "Adds this multiple of the old output"),
        text("in_data", 'd', "", "A file with the input"),
        integer("dump_output", 'o', "0", "1: write the tensors to dump_*.bin"),
        integer("ignore_nan", ' ', "0", "1: sums and products skip a NaN too"),
        text("input", ' ', "", "LENGTHS[,STRIDES][,alignN], in place of -D"),
        text("output", ' ', "", "LENGTHS[,STRIDES][,TYPE][,alignN], in place of -R"),
        text("indices", ' ', "", "Likewise, in place of -I; without --output, they are the only result"),
    ];

    const CALCULATION_FLAGS: &[Flag] = &[
        text("input", 'X', "256x4x8732", "LENGTHS[,STRIDES][,alignN]"),
        integer("DimToReduce", 'R', "1", "The reduced axis"),
        integer("ReduceCalculationOp", 'O', "2", "1 product, 2 sum"),
        integer("NanPropagation", 'N', "0", "As in MIOpen, 1 makes a sum take a NaN for zero"),
    ];

    const EXTREME_FLAGS: &[Flag] = &[
        text("input", 'X', "21x500x375", "LENGTHS[,STRIDES][,alignN]"),
        integer("DimToReduce", 'R', "0", "The reduced axis"),
        integer("ReduceExtremeOp", 'O', "1", EXTREME_OPS),
    ];

    fn nan_mode(ignores: bool) -> NanMode {
        if ignores { NanMode::Ignore } else { NanMode::Propagate }
    }

    fn reduce(flags: &Flags) -> Result<Job> {
        const WORDING: Wording = Wording {
            name: "Reduction",
            timing: &["GPU Kernel Time Reduction Elapsed: {ms} ms"],
            success: "ReduceTensor() Verifies on CPU and GPU (err={error})",
        };
        let x = match flags.optional_tensor("input", flags.dtype)? {
            Some(x) => x,
            None => TensorDesc::new(flags.dtype, &flags.list("DimLengths")?)?,
        };
        let op = ReduceOp::ALL[flags.within("ReduceOp", 0..=7)?];
        let mut y = flags.optional_tensor("output", flags.dtype)?;
        let mut indices = flags.optional_tensor("indices", DType::I32)?;
        if y.or(indices).is_none() {
            y = Some(TensorDesc::new(flags.dtype, &reduced_shape(&x, &flags.list("DimsToReduce")?)?)?);
        }
        if flags.is_on("IndicesUsed") && !op.is_extreme() {
            flags.notice("as in MIOpenDriver, only a minimum or a maximum has indices");
        } else if let (Some(y), None, true) = (y, indices, flags.is_on("IndicesUsed")) {
            indices = Some(TensorDesc::new(DType::I32, y.shape())?);
        }
        let nans = nan_mode(flags.is_on("ignore_nan") || op.is_extreme() && !flags.is_on("NanPropagation"));
        let step = WORDING.step(flags, true, Reduce::new(&x, y.as_ref(), indices.as_ref(), op, nans)?)?;
        Ok(Job::from_steps(vec![
            step.with_files(flags, &[("x", "in_data", "in"), ("y", "", "out"), ("indices", "", "out_indices")])?,
        ]))
    }

    /// The input, and the result of reducing one axis. `axes` are the flags that may stand in place of `--input`.
    fn along_one_axis(flags: &Flags, axes: &[Flag]) -> Result<(TensorDesc, TensorDesc)> {
        let x = match flags.lengths_by_axis(axes)? {
            Some(shape) => TensorDesc::new(flags.dtype, &shape)?,
            None => flags.tensor("input", flags.dtype)?,
        };
        Ok((x, TensorDesc::new(x.dtype(), &reduced_shape(&x, &[flags.axis("DimToReduce", x.rank())?])?)?))
    }

    fn calculation(flags: &Flags, axes: &[Flag]) -> Result<Job> {
        const WORDING: Wording =
            Wording { name: "Reduce Calculation", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };
        let op = [ReduceOp::Product, ReduceOp::Sum][flags.within("ReduceCalculationOp", 1..=2)? - 1];
        let (x, y) = along_one_axis(flags, axes)?;
        let nans = nan_mode(op == ReduceOp::Sum && flags.is_on("NanPropagation"));
        Ok(Job::from_steps(vec![WORDING.step(flags, true, Reduce::new(&x, Some(&y), None, op, nans)?)?]))
    }

    fn extreme(flags: &Flags, axes: &[Flag]) -> Result<Job> {
        const WORDING: Wording = Wording {
            name: "ReduceExtreme",
            timing: PLAIN_GENERAL,
            success: "{D} {name} Verifies on CPU ({error:g} < {limit:g})\n{D} {name} Incide Verifies on CPU and GPU",
        };
        let (x, y) = along_one_axis(flags, axes)?;
        let code = flags.within("ReduceExtremeOp", 1..=4)?;
        let op = [ReduceOp::Max, ReduceOp::Min][code % 2];
        let indices = y.with_dtype(DType::I32)?;
        let problem = Reduce::new(&x, Some(&y).filter(|_| code > 2), Some(&indices), op, NanMode::Propagate)?;
        Ok(Job::from_steps(vec![WORDING.step(flags, true, problem)?]))
    }
}
