//! `adam`, `adamw` and `transformersadamw`, each also with `amp`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_ops::pointwise::adam::{Adam, NUMBERS, Rule, TENSORS};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &Adam, tensors: &Tensors, scalars: &Scalars) -> String {
    let Rule { form, maximize, correct_bias } = problem.settings();
    let param = &tensors["param"];
    let usual = param.dtype();
    let mut line = Line::new(form.name(), usual);
    line.tensor("-d", param, usual).scalars(scalars, &problem.scalars());
    line.switch("-a", tensors.has("max_exp_avg_sq")).switch("-m", maximize);
    line.unless_default("-c", u8::from(correct_bias), 1);
    for name in TENSORS {
        let desc = tensors.exactly(name).filter(|desc| desc != param || name == "param_copy");
        line.optional_tensor(format_args!("--{name}"), desc, usual);
    }
    for name in NUMBERS {
        if let Some(desc) = tensors.exactly(name) {
            line.flag(format_args!("--{name}_type"), desc.dtype());
        }
    }
    line.finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::pointwise::adam::{Adam, Form, NUMBERS, Rule, TENSORS};
    use oxidnn_ops::registration::Registered;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{PLAIN, Wording};

    pub const ADAM: Base = Base {
        edge_cases: &[EdgeCases {
            op: "adam",
            empty: &["ampadam -d 0x4"],
            huge: &["adambfp16 -d 524300x4096 --grad 524300x4096,0x1"],
        }],
        ..base("adam", "A step of Adam", |flags| build(flags, Form::Adam, false))
    };
    pub const ADAMW: Base = base("adamw", "A step of AdamW", |flags| build(flags, Form::AdamW, false));
    pub const TRANSFORMERS: Base = base("transformersadamw", "A step of AdamW as in Transformers", |flags| {
        build(flags, Form::Transformers, false)
    });
    pub const AMP_ADAM: Base =
        base("ampadam", "adam with scaled 16-bit gradients", |flags| build(flags, Form::Adam, true));
    pub const AMP_ADAMW: Base = base("ampadamw", "adamw, likewise", |flags| build(flags, Form::AdamW, true));
    pub const AMP_TRANSFORMERS: Base =
        base("transformersampadamw", "transformersadamw, likewise", |flags| build(flags, Form::Transformers, true));

    const fn base(name: &'static str, about: &'static str, build: fn(&Flags) -> Result<Job>) -> Base {
        Base { name, about, syntax: Syntax::Coded(&[FLAGS], build), from_logger: |_| Vec::new(), edge_cases: &[] }
    }

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "1", "there is only one pass").ignored(),
        text("dims", 'd', "64x32x128", "The parameter, as LENGTHS[,STRIDES|,LAYOUT][,TYPE][,alignN]"),
        float("lr", 'l', "0.001", "The learning rate"),
        float("beta1", '1', "0.9", "The first moment's decay"),
        float("beta2", '2', "0.999", "The second moment's decay"),
        float("eps", 'e', "1e-8", "Added to the root of the second moment"),
        float("weight_decay", 'W', "0", "Weight decay"),
        integer("amsgrad", 'a', "0", "1: divide by the largest second moment so far"),
        integer("maximize", 'm', "0", "1: go up the gradient"),
        integer("correct_bias", 'c', "1", "0: leave the moments as they are"),
        integer("scale", 's', "65536", "With amp: what the gradient is divided by"),
        integer("found_inf", 'f', "0", "With amp, 1: skip the step"),
        text("step", ' ', "1", "The step's number, unless a tensor counts them"),
        text("grad", ' ', "", "The gradient, in the form of -d [default: like the parameter; with amp, of 16 bits]"),
        text("exp_avg", ' ', "", "The first moment, likewise"),
        text("exp_avg_sq", ' ', "", "The second moment, likewise"),
        text("max_exp_avg_sq", ' ', "", "Its maximum, likewise"),
        text("param_copy", ' ', "", "A copy of the new parameter [default: none; with amp, of 16 bits]"),
        text("grad_scale_type", ' ', "", "fp32 or int32: a tensor holds -s [default with amp: int32]"),
        text("found_inf_type", ' ', "", "fp32, int32 or uint8: a tensor holds -f [default with amp: uint8]"),
        text("step_type", ' ', "", "fp32 or int32: a tensor counts the steps [default with amp: int32]"),
    ];

    const WORDING: Wording =
        Wording { name: "Adam", timing: PLAIN, success: "{D} {name} Verifies OK on CPU reference" };

    /// With `amp` the parameter is fp32, and the base's suffix names the gradient's type.
    fn build(flags: &Flags, form: Form, amp: bool) -> Result<Job> {
        let param = flags.tensor("dims", if amp { DType::F32 } else { flags.dtype })?;
        let narrow = param.with_dtype(if flags.dtype == DType::F32 { DType::F16 } else { flags.dtype })?;
        let grad = if amp { narrow } else { param };
        let most = flags.is_on("amsgrad").then_some(param);
        let mut tensors = [Some(param), Some(param), Some(param), Some(grad), most, amp.then_some(narrow)];
        for (name, tensor) in TENSORS.into_iter().zip(&mut tensors).skip(1) {
            *tensor = flags.optional_tensor(name, flags.dtype)?.or(*tensor);
        }
        let mut numbers = [None; 3];
        for ((name, number), usual) in NUMBERS.into_iter().zip(&mut numbers).zip([DType::I32, DType::U8, DType::I32]) {
            let dtype = flags.named(&format!("{name}_type"))?.or(amp.then_some(usual));
            *number = dtype.map(|dtype| TensorDesc::new(dtype, &[1])).transpose()?;
        }
        let rule = Rule { form, maximize: flags.is_on("maximize"), correct_bias: flags.is_on("correct_bias") };
        let mut job = Job::from_steps(vec![WORDING.step(flags, true, Adam::new(rule, tensors, numbers)?)?]);
        Adam::check_scalars(&job.steps[0].case.scalars)?;

        let values = [("-s", flags.within("scale", 1..=i32::MAX as usize)?), ("-f", flags.is_on("found_inf").into())];
        for ((name, number), (flag, value)) in NUMBERS.into_iter().zip(numbers).zip(values) {
            let Some(dtype) = number.map(|desc| desc.dtype()) else { continue };
            let mut bytes = vec![0; dtype.size()];
            dtype.encode(value as f64, &mut bytes);
            job.steps[0].data.push((name, Box::new(move || bytes.clone())));
            job.command += &format!(" {flag} {value}");
        }
        Ok(job)
    }
}
