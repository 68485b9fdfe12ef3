//! `pool`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::{Dims, TensorDesc, VECTOR_BYTES};
use oxidnn_ops::pool::{PoolProblem, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &PoolProblem, tensors: &Tensors, _: &Scalars) -> String {
    let settings = problem.settings();
    let saves_indices = !settings.pass.is_backward() && settings.index_mode.is_some();
    layer(&settings, tensors).switch("--save_indices", saves_indices).direction(settings.pass).finish()
}

/// In MIOpen's flags, where only `-F 0` makes the forward pass write indices.
pub fn tuning_key(problem: &PoolProblem, tensors: &Tensors, _: &Scalars) -> String {
    let settings = problem.settings();
    let passes = if settings.pass.is_backward() { 2 } else { u8::from(settings.index_mode.is_none()) };
    layer(&settings, tensors).flag("-F", passes).finish()
}

/// Every flag but the choice of passes.
fn layer(settings: &Settings, tensors: &Tensors) -> Line {
    // Strides that are left out would follow the input's layout.
    let in_full = |desc: &TensorDesc| match desc.alignment() {
        VECTOR_BYTES => format!("{},{}", Dims(desc.shape()), Dims(desc.strides())),
        bytes => format!("{},{},align{bytes}", Dims(desc.shape()), Dims(desc.strides())),
    };
    let x = &tensors["x"];
    let y = &tensors["y"];
    let mut line = Line::new("pool", x.dtype());
    line.flag("--input", in_full(x)).flag("--output", in_full(y)).flag("-m", settings.mode);
    if settings.adaptive {
        line.flag("--adaptive", 1);
    } else {
        let Settings { size, stride, dilation, padding, .. } = settings;
        let padding_after = settings.padding_after.as_ref().unwrap_or(padding);
        let flags = [["-Z", "-s", "-o", "d"], ["-y", "-v", "-p", "h"], ["-x", "-u", "-q", "w"]];
        for (axis, [size_flag, stride_flag, pad_flag, letter]) in flags[5 - x.rank()..].iter().enumerate() {
            line.flag(size_flag, size[axis]).flag(stride_flag, stride[axis]).flag(pad_flag, padding[axis]);
            line.unless_default(format_args!("--pad_end_{letter}"), padding_after[axis], padding[axis]);
            line.unless_default(format_args!("--dilation_{letter}"), dilation[axis], 1);
        }
    }
    if let Some(mode) = settings.index_mode {
        let indices = &tensors["indices"];
        line.flag("-M", mode as u8).flag("-I", indices.dtype());
        line.unless_default("--indices", in_full(indices), in_full(y));
    }
    line
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::pool::{IndexMode, PoolMode, PoolProblem, Pooling, Window};

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{ON_CPU_AND_GPU, PLAIN, Wording};

    pub const BASE: Base = Base {
        name: "pool",
        about: "Pooling and its gradient",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "pool",
            empty: &["pool --input 0x3x8x8", "pool --input 2x0x8x8 -m avg"],
            huge: &["poolbfp16 --input 129x64x512x512,NHWC -y 3 -x 3 -v 2 -u 2 -F 0"],
        }],
        from_logger,
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "0 both passes, 1 forward and without indices, 2 backward"),
        text("input", 'W', "100x3x32x32,NCHW", "LENGTHS[,STRIDES or LAYOUT][,alignN], of rank 3, 4 or 5"),
        text("output", 'O', "", "Likewise [default: every window that fits, in the input's layout]"),
        text("dinput", 'D', "", "The input's gradient [default: as the input]"),
        text("doutput", 'H', "", "The output's gradient [default: as the output]"),
        text("mode", 'm', "max", "max, avg (padding not counted) or avg_in (counted)"),
        integer("win_d", 'Z', "3", "Window depth"),
        integer("win_h", 'y', "3", "Window height"),
        integer("win_w", 'x', "3", "Window width"),
        integer("pool_stride_d", 's', "1", "Stride along the depth"),
        integer("pool_stride_h", 'v', "1", "Stride along the height"),
        integer("pool_stride_w", 'u', "1", "Stride along the width"),
        integer("pad_d", 'o', "0", "Padding along the depth"),
        integer("pad_h", 'p', "0", "Padding along the height"),
        integer("pad_w", 'q', "0", "Padding along the width"),
        text(
            "pad_mode",
            'z',
            "default",
            "default, same or valid: as in MIOpen, it sets the output's size and not the padding",
        ),
        integer(
            "index_position",
            'M',
            "",
            "0: an index counts within the window, 1: within the image [default: 0, in 3-D 1]",
        ),
        text(
            "index_type",
            'I',
            "",
            "miopenIndexUint8, 16, 32 or 64, or a type's name [default: the smallest that fits]",
        ),
        text("in_data", 'j', "", "A file with the input"),
        text("out_data", 'k', "", "A file with the output's gradient"),
        text("dump_root", 'l', "", "use --dump_output 1, which writes to the current folder").ignored(),
        float("pad_val", 'r', "0", "padding is ignored, or counts as zeros").ignored(),
        integer("print", 'P', "1", "the output is always the same").ignored(),
        integer("pad_end_d", ' ', "", "Padding after the depth, if not --pad_d"),
        integer("pad_end_h", ' ', "", "Padding after the height, if not --pad_h"),
        integer("pad_end_w", ' ', "", "Padding after the width, if not --pad_w"),
        integer("dilation_d", ' ', "1", "Dilation along the depth"),
        integer("dilation_h", ' ', "1", "Dilation along the height"),
        integer("dilation_w", ' ', "1", "Dilation along the width"),
        integer("ceil_mode", ' ', "0", "1: keep a last window that hangs over the end"),
        integer("adaptive", ' ', "0", "1: the windows follow from --output; without that, one covers each channel"),
        text("indices", ' ', "", "The layout of the indices, in the form of --output [default: as the output]"),
        integer("save_indices", ' ', "0", "1: -F 1 writes a maximum's indices too"),
        integer("dump_output", ' ', "0", "1: write the tensors to dump_*.bin"),
    ];

    const WORDING: Wording = Wording { name: "Pooling", timing: PLAIN, success: ON_CPU_AND_GPU };

    const FILES: &[(&str, &str, &str)] =
        &[("x", "in_data", "in"), ("dy", "out_data", "dout"), ("y", "", "out"), ("dx", "", "din")];

    /// The logger writes a backward call as `-F 0`, which the driver reads as both passes.
    fn from_logger(words: &mut [String]) -> Vec<String> {
        if let Some(at) = words.windows(2).position(|pair| pair == ["-F", "0"]) {
            words[at + 1] = "2".into();
        }
        Vec::new()
    }

    /// The tensor that a flag gives, if any. Lengths alone take the layout of `like`.
    fn tensor_or(flags: &Flags, flag: &str, like: &TensorDesc) -> Result<TensorDesc> {
        Ok(match flags.optional_tensor(flag, like.dtype())? {
            Some(desc) if flags.text(flag).contains(',') => desc,
            Some(desc) => TensorDesc::packed(like.dtype(), desc.shape(), like.layout())?,
            None => *like,
        })
    }

    /// The window on an axis, and the output's length.
    fn window(flags: &Flags, name: &str, input: usize) -> Result<(Window, usize)> {
        let flag = |stem| format!("{stem}_{}", &name[..1]);
        let pad = flag("pad");
        let pad_end = flag("pad_end");
        let window = Window {
            size: flags.at_least(&flag("win"), 1)?,
            stride: flags.at_least(&flag("pool_stride"), 1)?,
            dilation: flags.at_least(&flag("dilation"), 1)?,
            pad_before: flags.at_least(&pad, 0)?,
            pad_after: flags.at_least(if flags.given(&pad_end) { &pad_end } else { &pad }, 0)?,
        };
        match flags.text("pad_mode") {
            _ if flags.given("output") => Ok((window, 1)),
            "default" => Ok(window.place(name, input, flags.is_on("ceil_mode"))?),
            "valid" => {
                let (_, output) = Window { pad_before: 0, pad_after: 0, ..window }.place(name, input, false)?;
                Ok((window.padded_for(input, output), output))
            }
            "same" => {
                let pad_after = window.pad_after.max(window.extent());
                Ok((Window { pad_after, ..window }, input.div_ceil(window.stride)))
            }
            _ => Err(flags.refuse("pad_mode", "default, same or valid")),
        }
    }

    fn with_indices(flags: &Flags, pooling: Pooling) -> Result<Pooling> {
        let by_image = if flags.given("index_position") {
            flags.within("index_position", 0..=1)? == 1
        } else {
            pooling.y().rank() == 5
        };
        let mode = if by_image { IndexMode::Image } else { IndexMode::Window };
        let dtype = match (flags.text("index_type").trim_start_matches("miopenIndex"), pooling.names(mode)) {
            ("", ..256) => DType::U8,
            ("", ..65536) => DType::U16,
            ("", _) => DType::U32,
            (name, _) => name.parse().map_err(|_| flags.refuse("index_type", "miopenIndexUint8, 16, 32 or 64"))?,
        };
        Ok(pooling.with_indices(&tensor_or(flags, "indices", &pooling.y().with_dtype(dtype)?)?, mode)?)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let x = flags.tensor("input", flags.dtype)?;
        let mode = flags.named("mode")?.unwrap_or(PoolMode::Max);
        let Some(names) = 5usize.checked_sub(x.rank()).and_then(|skipped| ["depth", "height", "width"].get(skipped..))
        else {
            return Err(flags.refuse("input", "of rank 3, 4 or 5"));
        };
        let mut shape = x.shape().to_vec();
        let mut windows = Vec::new();
        for (name, length) in names.iter().zip(&mut shape[2..]) {
            let found = (!flags.is_on("adaptive")).then(|| window(flags, name, *length)).transpose()?;
            *length = found.map_or(1, |(_, output)| output);
            windows.extend(found.map(|(window, _)| window));
        }
        let y = tensor_or(flags, "output", &TensorDesc::packed(x.dtype(), &shape, x.layout())?)?;
        Job::both_ways(flags, |forward| {
            let (x, y) =
                if forward { (x, y) } else { (tensor_or(flags, "dinput", &x)?, tensor_or(flags, "doutput", &y)?) };
            let mut pooling = Pooling::new(&x, &y, mode, &windows)?;
            if mode == PoolMode::Max && (flags.integer("forw") != 1 || flags.is_on("save_indices")) {
                pooling = with_indices(flags, pooling)?;
            }
            let problem = if forward { PoolProblem::forward(pooling) } else { PoolProblem::backward(pooling)? };
            WORDING.step(flags, forward, problem)?.with_files(flags, FILES)
        })
    }
}
