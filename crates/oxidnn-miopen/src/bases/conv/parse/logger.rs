//! Mending the lines that MIOpen's logger writes for a convolution.

/// The logger prints a transposed convolution's `-k` for one group, and the driver reads it as the total.
pub fn from_logger(words: &mut [String]) -> Vec<String> {
    let place =
        |flag: &str| words.iter().rposition(|word| word == flag).map(|at| at + 1).filter(|&at| at < words.len());
    let number = |flag| place(flag).and_then(|at| words[at].parse::<u64>().ok());
    let mut notices = vec!["MIOpen does not log a convolution's strides, alpha or beta, and logs fp8 and fp64 as fp32: such lines run packed, with alpha 1 and beta 0, in the type that they name".to_owned()];
    if place("-m").is_none_or(|at| words[at] != "trans") {
        return notices;
    }
    if ["-u", "-v", "--conv_stride_d"].iter().any(|flag| number(flag) > Some(1)) {
        notices.push(
            "MIOpen does not log a transposed convolution's output padding: 0 is assumed (add -Y and -X to set it)"
                .into(),
        );
    }
    if let (Some(at), Some(filters), Some(groups @ 2..)) = (place("-k"), number("-k"), number("-g")) {
        words[at] = filters.saturating_mul(groups).to_string();
        notices.push(format!(
            "MIOpen logs a transposed convolution's -k for one group: -k {filters} with -g {groups} is run as -k {}",
            words[at]
        ));
    }
    notices
}
