//! Flags that some MIOpen releases name in another way, rewritten into those of our tables.
//!
//! A name is listed only if no release gives it another meaning for the same base.

use crate::driver::takes_value;

const NORMS: &[&str] = &["layernorm", "addlayernorm", "t5layernorm"];
const CONVOLUTIONS: &[&str] = &["conv", "CBAInfer", "CAInfer"];

/// The bases, another name, and ours.
const ALIASES: &[(&[&str], &str, &str)] = &[
    // Up to ROCm 2.1.
    (CONVOLUTIONS, "--conv_stride_0", "--conv_stride_h"),
    (CONVOLUTIONS, "--conv_stride_1", "--conv_stride_w"),
    // Up to ROCm 3.1.
    (&["pool"], "--pool_stride_0", "--pool_stride_w"),
    (&["pool"], "--pool_stride_1", "--pool_stride_h"),
    // MIOpen 1.
    (&["activ"], "--power", "--gamma"),
    (&["activ"], "-P", "--gamma"),
    (&["gemm"], "--batchsize", "--batch_count"),
    // ROCm 6.0 and 6.1.
    (NORMS, "--batchsize", "--in_n"),
    (NORMS, "-n", "--in_n"),
    (NORMS, "--in_channels", "--in_c"),
    (NORMS, "-c", "--in_c"),
    (NORMS, "--nomalized_dim", "--normalized_dim"),
    // Only the logger writes these, but people copy its lines without the prefix that marks them.
    (&["bnorm"], "-M", "--mode"),
    (&["rope", "reduceextreme"], "-input", "--input"),
];

const REFERENCE_THREADS: &str = "the reference always uses every thread";
const GRAPH: &str = "GPU times always come from a graph";

/// Flags that change nothing here: the bases (none for all), the names, and why.
const WITHOUT_EFFECT: &[(&[&str], &[&str], &str)] = &[
    (&[], &["--mt", "--parallel", "--multithreaded"], REFERENCE_THREADS),
    (&["layernorm", "addlayernorm", "t5layernorm", "groupnorm", "dropout"], &["-u"], REFERENCE_THREADS),
    (&["cat", "transformersadamw", "transformersampadamw"], &["-M"], REFERENCE_THREADS),
    (&["pool"], &["-U"], REFERENCE_THREADS),
    (&["ctc", "gemm"], &["-p"], REFERENCE_THREADS),
    (&["reduce"], &["-m"], REFERENCE_THREADS),
    (&[], &["--use_hip_graph"], GRAPH),
    (&["activ"], &["-J"], GRAPH),
    (&["pool"], &["--out_channels"], "pooling keeps the channels"),
    (&["rnn"], &["--search", "-s"], "use --tune"),
    (&["rnn"], &["--printconv"], "the output is always the same"),
];

/// How `pool` took its input up to ROCm 5.0: each flag's names and its default. The last is the spatial rank.
const OLD_POOL_INPUT: [([&str; 2], &str); 6] = [
    (["-n", "--batchsize"], "100"),
    (["-c", "--in_channels"], "3"),
    (["-D", "--in_d"], "32"),
    (["-H", "--in_h"], "32"),
    (["-W", "--in_w"], "32"),
    (["-d", "--spatial_dim"], "2"),
];

/// A flag and its value, or a word that stands alone.
struct Argument {
    flag: String,
    value: Option<String>,
}

/// `words`, the base first, with the flags of `base`'s table. Dropped flags add to `notices`.
pub fn rename_flags(base: &str, words: &[String], notices: &mut Vec<String>) -> Vec<String> {
    let mut arguments = arguments(&words[1..]);
    for Argument { flag, .. } in &mut arguments {
        if let Some((_, _, ours)) = ALIASES.iter().find(|(bases, other, _)| bases.contains(&base) && other == flag) {
            *flag = (*ours).to_owned();
        }
    }
    arguments.retain(|Argument { flag, value }| {
        let row = WITHOUT_EFFECT
            .iter()
            .find(|(bases, names, _)| (bases.is_empty() || bases.contains(&base)) && names.contains(&flag.as_str()));
        // Without a number after it, the flag stays for the parser to refuse.
        let number = value.as_ref().and_then(|value| value.parse::<i64>().ok());
        let (Some((_, _, why)), Some(number)) = (row, number) else { return true };
        if number != 0 {
            notices.push(format!("{flag} has no effect here: {why}"));
        }
        false
    });
    if base == "pool" {
        gather_pool_input(&mut arguments);
    }
    let flags = arguments.into_iter().flat_map(|Argument { flag, value }| [Some(flag), value]).flatten();
    words[..1].iter().cloned().chain(flags).collect()
}

fn arguments(words: &[String]) -> Vec<Argument> {
    let mut arguments = Vec::new();
    let mut words = words.iter().cloned().peekable();
    while let Some(flag) = words.next() {
        let value = words.next_if(|next| takes_value(&flag, next));
        arguments.push(Argument { flag, value });
    }
    arguments
}

/// `-D`, `-H` and `-W` have since come to mean whole tensors, which a single number cannot be.
fn gather_pool_input(arguments: &mut Vec<Argument>) {
    if arguments.iter().any(|argument| argument.flag == "--input") {
        return;
    }
    let mut values = OLD_POOL_INPUT.map(|(_, default)| default.to_owned());
    let given = arguments.len();
    arguments.retain(|Argument { flag, value }| {
        let place = OLD_POOL_INPUT.iter().position(|(names, _)| names.contains(&flag.as_str()));
        let number = value.as_ref().filter(|value| value.parse::<u64>().is_ok());
        let (Some(place), Some(number)) = (place, number) else { return true };
        values[place].clone_from(number);
        false
    });
    if arguments.len() == given {
        return;
    }
    let [n, c, d, h, w, spatial_rank] = values;
    let input = match spatial_rank.as_str() {
        "2" => format!("{n}x{c}x{h}x{w}"),
        "3" => format!("{n}x{c}x{d}x{h}x{w}"),
        other => format!("a spatial rank (-d) of {other}"),
    };
    arguments.insert(0, Argument { flag: "--input".into(), value: Some(input) });
}
