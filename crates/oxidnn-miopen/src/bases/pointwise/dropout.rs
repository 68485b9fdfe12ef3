//! `dropout`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::Dims;
use oxidnn_ops::pointwise::dropout::{Dropout, Mask, Settings, xorwow};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &Dropout, tensors: &Tensors, scalars: &Scalars) -> String {
    let Settings { pass, mask, noise_shape, in_place, advance } = problem.settings();
    let [from, to] = if pass.is_backward() { [("out", "dy"), ("in", "dx")] } else { [("in", "x"), ("out", "y")] };
    let input = &tensors[from.1];
    let mut line = Line::new("dropout", input.dtype());
    line.flag("-d", Dims(input.shape()).to_string().replace('x', ",")).flag("-p", scalars.float("rate"));
    if mask == Mask::Given {
        // A gradient reads the mask by default.
        line.switch("-e", !pass.is_backward());
    } else if let Some(states) = tensors.exactly("states") {
        line.unless_default("--states", states.shape()[0], xorwow::USUAL_STATES).switch("--advance", advance);
        line.unless_default("--mask", mask, Mask::Stored);
    } else {
        let seed = scalars.integer("seed");
        line.flag("--generator", "philox").unless_default("-l", seed as u32, 0).unless_default("-m", seed >> 32, 0);
        line.unless_default("--offset", scalars.integer("offset"), 0).switch("--counter", tensors.has("counter"));
        line.unless_default("--mask", mask, Mask::Absent);
    }
    if let Some(shape) = noise_shape {
        line.flag("--noise_shape", Dims(&shape));
    }
    if in_place {
        line.placement("in", input).flag("--in_place", 1);
    } else {
        line.placement(from.0, input).placement(to.0, &tensors[to.1]);
    }
    line.direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_ops::pointwise::dropout::{Dropout, Generator, Mask, xorwow};
    use oxidnn_ops::registration::Registered;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, placement, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "dropout",
        about: "Dropout and its gradient",
        syntax: Syntax::Coded(&[FLAGS, placement!("in"), placement!("out")], build),
        edge_cases: &[EdgeCases {
            op: "dropout",
            empty: &["dropout -d 0,4 --states 256 --advance 1", "dropout -d 0,4 --generator philox"],
            huge: &["dropoutbfp16 -d 524300,4096 --generator philox -F 1"],
        }],
        from_logger: |_| {
            vec!["MIOpen logs dropout's rank as -d, and not its shape: a vector of that length is run (set -d to the lengths)".into()]
        },
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "0: both passes; 1: forward; 2: backward"),
        integer("iter", 'i', "1", "Calls in each timing"),
        text("input_dim", 'd', "4", "The lengths, joined by commas"),
        float("dropout", 'p', "0.5", "The rate"),
        integer("seed_low", 'l', "0", "The seed's low 32 bits"),
        integer("seed_high", 'm', "0", "Its high 32 bits"),
        integer("use_mask", 'e', "0", "1: read the mask rather than draw it"),
        integer("gen_file", 'f', "0", "the generator needs no table").ignored(),
        integer("dump_output", 'o', "0", "1: write the tensors to dump_*.bin"),
        text("generator", ' ', "xorwow", "xorwow or philox"),
        text(
            "mask",
            ' ',
            "",
            "stored, given, or none: the gradient draws it again [default: stored; with philox, none]",
        ),
        text("noise_shape", ' ', "", "The mask's lengths, joined by x, if it broadcasts"),
        text("offset", ' ', "0", "With philox: which of the seed's streams to use"),
        integer("counter", ' ', "0", "With philox, 1: add a seed and an offset from device memory"),
        integer("states", ' ', "16384", "With xorwow: how many"),
        integer("advance", ' ', "0", "With xorwow, 1: write the states back"),
        integer("in_place", ' ', "0", "1: overwrite x going forward, and dy going backward"),
    ];

    const FILES: &[(&str, &str, &str)] =
        &[("x", "", "in"), ("dy", "", "dout"), ("y", "", "fwd_out"), ("dx", "", "bwd_out"), ("mask", "", "mask")];

    const WORDING: Wording = Wording {
        name: "Dropout",
        timing: &["GPU Kernel Time {D} {name}. Elapsed: {ms} ms (average)"],
        success: "{D} {name} Verifies on CPU and GPU ({error:g})",
    };

    /// MIOpen's driver takes each half as signed, and its logger prints it as unsigned.
    fn seed(flags: &Flags) -> Result<u64> {
        let half = |flag| match flags.integer(flag) {
            bits @ -0x8000_0000..=0xffff_ffff => Ok(u64::from(bits as u32)),
            _ => Err(flags.refuse(flag, "a number of 32 bits")),
        };
        Ok(half("seed_high")? << 32 | half("seed_low")?)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let shape = flags.lengths("input_dim", &flags.text("input_dim").replace(',', "x"));
        let shape = shape.map_err(|_| flags.refuse("input_dim", "whole numbers joined by commas"))?;
        let noise = if flags.given("noise_shape") {
            flags.lengths("noise_shape", flags.text("noise_shape"))?
        } else {
            shape.clone()
        };
        let x = flags.placed("in", flags.dtype, &shape)?;
        let y = flags.placed("out", flags.dtype, &shape)?;
        let seed = seed(flags)?;
        let states = flags.within("states", 0..=1 << 24)?;
        let (generator, usual) = match flags.text("generator") {
            "philox" => (Generator::Philox { counter: flags.is_on("counter") }, Mask::Absent),
            "xorwow" => (Generator::Xorwow { states, advance: flags.is_on("advance") }, Mask::Stored),
            _ => return Err(flags.refuse("generator", "xorwow or philox")),
        };
        let mask = if flags.is_on("use_mask") { Mask::Given } else { flags.named("mask")?.unwrap_or(usual) };

        let mut job = Job::both_ways(flags, |forward| {
            let tensors = match forward {
                _ if flags.is_on("in_place") => (&x, None),
                true => (&x, Some(&y)),
                false => (&y, Some(&x)),
            };
            let mask = if forward || mask == Mask::Absent { mask } else { Mask::Given };
            let step = WORDING.step(flags, forward, Dropout::new(!forward, tensors, &noise, mask, generator)?)?;
            let mut step = step.with_renamed_scalars(flags, &[("rate", "dropout")])?.with_files(flags, FILES)?;
            Dropout::check_scalars(&step.case.scalars)?;
            match generator {
                _ if mask == Mask::Given => {}
                Generator::Philox { .. } => step.case.scalars.set("seed", seed)?,
                Generator::Xorwow { .. } => step.data.push((
                    "states",
                    Box::new(move || xorwow::states(seed).take(states).flatten().flat_map(u32::to_ne_bytes).collect()),
                )),
            }
            Ok(step)
        })?;
        // The states are data, so the problem's own line does not have their seed.
        if seed != 0 && job.steps.iter().any(|step| !step.data.is_empty()) {
            job.command += &format!(" -l {} -m {}", seed as u32, seed >> 32);
        }
        Ok(job)
    }
}
