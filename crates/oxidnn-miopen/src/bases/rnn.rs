//! `rnn` and `rnn_seq`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::DType;
use oxidnn_matmul::rnn::{RnnCell, RnnPass, RnnProblem, RnnStates, RnnWeightLayout, SequenceLayout};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &RnnProblem, tensors: &Tensors, scalars: &Scalars) -> String {
    let passes = match problem.settings().pass {
        RnnPass::Inference | RnnPass::Training => 1,
        RnnPass::BackwardData => 2,
        RnnPass::BackwardWeights => 4,
    };
    line(problem, tensors["x"].dtype(), scalars, passes)
}

/// The line for the passes whose bits are in `passes`.
fn line(problem: &RnnProblem, dtype: DType, scalars: &Scalars, passes: usize) -> String {
    let settings = problem.settings();
    let is_plain = settings.layout == SequenceLayout::Packed && settings.lengths.is_none();
    let mut line = Line::new(if is_plain { "rnn" } else { "rnn_seq" }, dtype);
    line.flag("-n", settings.batch).flag("-k", settings.steps);
    if let Some(lengths) = &settings.lengths {
        line.flag("-K", Vec::from_iter(lengths.iter().map(usize::to_string)).join(","));
    }
    line.unless_default("-I", settings.layout as usize + 1, 1);
    line.flag("-W", settings.input).flag("-H", settings.hidden).flag("-l", settings.layers);
    line.flag("-r", u8::from(settings.bidirectional)).flag("-b", u8::from(settings.bias)).flag("-m", settings.cell);
    line.switch("-p", settings.skip_input).unless_default("--projection", settings.projection, 0);
    line.unless_default("--weight_layout", settings.weight_layout, RnnWeightLayout::Miopen);

    let RnnStates { initial: [hx, cx], last: [hy, cy] } = problem.states();
    let states = [("hx", hx), ("cx", cx), ("hy", hy), ("cy", cy)];
    let states = Vec::from_iter(states.into_iter().filter_map(|(name, is_given)| is_given.then_some(name)));
    let all_states = if settings.cell == RnnCell::Lstm { 4 } else { 2 };
    if states.len() < all_states {
        line.flag("--states", if states.is_empty() { "none".into() } else { states.join(",") });
    }
    if settings.dropout {
        let seed = scalars.integer("seed");
        line.flag("-U", 1).flag("-P", scalars.float("dropout")).flag("-L", seed as u32).flag("-M", seed >> 32);
    }
    line.flag("-F", passes).switch("-c", settings.pass == RnnPass::Inference).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_check::Verdict;
    use oxidnn_core::plan::Case;
    use oxidnn_matmul::rnn::{
        RnnCell, RnnOptions, RnnPass, RnnProblem, RnnStates, RnnWeightLayout, SequenceLayout, Sequences,
    };

    use crate::Result;
    use crate::driver::general;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Lines, Step, Syntax, Timing, float, integer, text};

    pub const RNN: Base = Base {
        name: "rnn",
        about: "RNN, LSTM and GRU, given each step's batch size",
        syntax: Syntax::Coded(&[BY_STEP, NETWORK], |flags| build(flags, "in_h", &by_step(flags)?)),
        edge_cases: &[EdgeCases {
            op: "rnn",
            empty: &["rnn_seq -m lstm -n 0 -k 3 -b 1", "rnn_seq -m gru -n 2 -k 0 -b 1"],
            huge: &["rnnbfp16 -m tanh -n 2049 -k 128 -W 8192 -H 8 -c 1 -F 1"],
        }],
        from_logger: |_| Vec::new(),
    };

    pub const RNN_SEQ: Base = Base {
        name: "rnn_seq",
        about: "RNN, LSTM and GRU, given each sample's length",
        syntax: Syntax::Coded(&[BY_SAMPLE, NETWORK], |flags| build(flags, "in_vec", &by_sample(flags)?)),
        edge_cases: &[],
        from_logger: |_| Vec::new(),
    };

    /// Lists are held in memory, so their lengths have a limit.
    const LONGEST_LIST: usize = 1 << 26;

    const BY_STEP: &[Flag] = &[
        text("batchsize", 'n', "4", "Each step's batch size, joined by commas; the last repeats"),
        integer("seq_len", 'k', "1", "Steps"),
        integer("in_h", 'W', "32", "Input width"),
        integer("use_padding", 'q', "0", "1: every step has the rows of the first"),
    ];

    const BY_SAMPLE: &[Flag] = &[
        integer("batch_size", 'n', "4", "Batch size"),
        integer("seq_len", 'k', "10", "The most steps"),
        text("seq_len_array", 'K', "", "Each sample's length, joined by commas; the last repeats [default: -k]"),
        integer("in_vec", 'W', "32", "Input width"),
        integer("io_layout", 'I', "1", "1: packed; 2: time-major, padded; 3: batch-major, padded"),
    ];

    const NETWORK: &[Flag] = &[
        integer("forw", 'F', "0", "A sum of 1 (forward), 2 (backward data) and 4 (backward weights); 0 is all"),
        text("mode", 'm', "tanh", "relu, tanh, lstm or gru"),
        integer("num_layer", 'l', "1", "Layers"),
        integer("hid_h", 'H', "32", "Hidden size"),
        integer("bidirection", 'r', "0", "1: two directions"),
        integer("bias", 'b', "0", "1: with biases"),
        integer("inputmode", 'p', "0", "1: skip the first layer's input matrix"),
        integer("fwdtype", 'c', "0", "0: training; 1: inference, which has only the forward pass"),
        integer("use_dropout", 'U', "0", "1: dropout between layers"),
        float("dropout", 'P', "0.0", "The dropout rate"),
        integer("seed_low", 'L', "0", "The low half of the dropout's seed"),
        integer("seed_high", 'M', "0", "Its high half"),
        integer("dump_output", 'o', "0", "1: write the tensors to files"),
        integer("iter", 'i', "2", "Calls in each timing"),
        integer("rnnalgo", 'a', "0", "--solution chooses among our solvers").ignored(),
        integer("datatype", 'f', "1", "the base's suffix gives the type").ignored(),
        integer("projection", ' ', "0", "The width that an LSTM's output is projected to"),
        text("weight_layout", ' ', "miopen", "miopen (one buffer) or pytorch (a tensor for each parameter)"),
        text("states", ' ', "hx,cx,hy,cy", "The states that are given or wanted, or none"),
    ];

    fn by_step(flags: &Flags) -> Result<Sequences> {
        let layout = [SequenceLayout::Packed, SequenceLayout::TimeMajor][flags.within("use_padding", 0..=1)?];
        let steps = flags.within("seq_len", 0..=LONGEST_LIST)?;
        Ok(match flags.list_of("batchsize", steps.max(1))?[..] {
            [batch, ..] if batch > LONGEST_LIST => {
                return Err(flags.refuse("batchsize", format_args!("at most {LONGEST_LIST}")));
            }
            [batch] => Sequences::uniform(layout, steps, batch)?,
            ref sizes => Sequences::from_batch_sizes(layout, sizes)?,
        })
    }

    fn by_sample(flags: &Flags) -> Result<Sequences> {
        let layout = SequenceLayout::ALL[flags.within("io_layout", 1..=3)? - 1];
        let steps = flags.within("seq_len", 0..=LONGEST_LIST)?;
        let batch = flags.within("batch_size", 0..=LONGEST_LIST)?;
        Ok(match flags.text("seq_len_array") {
            "" => Sequences::uniform(layout, steps, batch)?,
            _ => Sequences::new(layout, steps, &flags.list_of("seq_len_array", batch)?)?,
        })
    }

    fn states(flags: &Flags) -> Result<RnnStates> {
        const NAMES: [&str; 4] = ["hx", "cx", "hy", "cy"];
        let given: Vec<_> = flags.text("states").split(',').filter(|&name| name != "none").collect();
        if given.iter().any(|name| !NAMES.contains(name)) {
            return Err(flags.refuse("states", "some of hx, cx, hy and cy joined by commas, or none"));
        }
        let [hx, cx, hy, cy] = NAMES.map(|name| given.contains(&name));
        Ok(RnnStates { initial: [hx, cx], last: [hy, cy] })
    }

    fn build(flags: &Flags, input_flag: &str, sequences: &Sequences) -> Result<Job> {
        let is_on = |long| flags.within(long, 0..=1).map(|value| value == 1);
        let cell = flags.named("mode")?.unwrap_or(RnnCell::Tanh);
        let options = RnnOptions::new(cell, flags.at_least(input_flag, 1)?, flags.at_least("hid_h", 1)?)
            .layers(flags.at_least("num_layer", 1)?)
            .bidirectional(is_on("bidirection")?)
            .bias(is_on("bias")?)
            .skip_input(is_on("inputmode")?)
            .projection(flags.at_least("projection", 0)?)
            .weight_layout(flags.named("weight_layout")?.unwrap_or(RnnWeightLayout::Miopen));
        if !(0.0..=1.0).contains(&flags.float("dropout")) {
            return Err(flags.refuse("dropout", "from 0 to 1"));
        }
        let [low, high] = ["seed_low", "seed_high"].map(|half| u64::from(flags.integer(half).max(0) as u32));

        let is_inference = is_on("fwdtype")?;
        let asked = flags.within("forw", 0..=7)?;
        if is_inference && asked > 1 {
            return Err(flags.refuse("forw", "0 or 1 in inference (-c 1)"));
        }
        let (forward, mask) = if is_inference { (RnnPass::Inference, 1) } else { (RnnPass::Training, asked) };
        let passes = [
            (forward, "forward"),
            (RnnPass::BackwardData, "backward_data"),
            (RnnPass::BackwardWeights, "backward_weights"),
        ];
        let mut job = Job::default();
        for (index, (pass, name)) in
            passes.into_iter().enumerate().filter(|(index, _)| mask == 0 || mask >> index & 1 == 1)
        {
            let problem =
                RnnProblem::new(&options, sequences, flags.dtype, states(flags)?, is_on("use_dropout")?, pass)?;
            let mut case = Case::new(problem.clone());
            if case.scalars.get("dropout").is_some() {
                case.scalars.set("dropout", flags.float("dropout"))?;
                case.scalars.set("seed", high << 32 | low)?;
            }
            if job.steps.is_empty() {
                job.command = format!("MIOpenDriver {}", super::line(&problem, flags.dtype, &case.scalars, mask));
            }
            let has = |name| case.problem.operands().iter().any(|operand| operand.name == name && operand.is_output());
            let lines = RnnLines { index, states: [has("hy") || has("dhx"), has("cy") || has("dcx")] };
            let dumps = [("x", "in"), ("w", "wei"), ("y", "fwd_out"), ("dx", "bwd_din"), ("dw", "bwd_dwei")];
            job.steps.push(Step { dumps: dumps.into(), ..Step::new(name, case, lines) });
        }
        job.label = format!(
            "{cell} {} {}x{} H{} L{} {}",
            flags.dtype,
            sequences.steps(),
            sequences.batch(),
            flags.text("hid_h"),
            flags.text("num_layer"),
            sequences.layout()
        );
        Ok(job)
    }

    struct RnnLines {
        /// Forward, backward data or backward weights.
        index: usize,
        /// Whether the pass writes an h, and a c.
        states: [bool; 2],
    }

    impl Lines for RnnLines {
        fn timing(&self, Timing { time_us, wall_us, .. }: &Timing) -> Vec<String> {
            let title = format!("{} RNN time results:", ["Forward", "Backward Data", "Backward Weights"][self.index]);
            let wall = wall_us.map(|(us, _)| format!("Wall-clock Time Elapsed: {:.6} ms", us / 1e3));
            [title, format!("GPU Kernel Time Elapsed: {:.6} ms", time_us / 1e3)].into_iter().chain(wall).collect()
        }

        fn verdict(&self, verdict: &Verdict) -> String {
            // Scripts match MIOpen's spelling of "inital".
            let [pass, h, c] = [
                ["Forward RNN", "final hidden", "final cell"],
                ["Backward RNN Data", "initial hidden state", "inital cell state"],
                ["Backward RNN Weights", "", ""],
            ][self.index];
            if verdict.fault.is_some() {
                return format!("{pass} FAILED: {} > {}", general(verdict.worst.0), general(verdict.worst.1));
            }
            let checked = [(pass, true), (h, self.states[0]), (c, self.states[1])].into_iter().filter(|it| it.1);
            checked.map(|(name, _)| format!("{name} Verifies on CPU and GPU")).collect::<Vec<_>>().join("\n")
        }
    }
}
