//! Mending lines that MIOpen's logger writes and its own driver cannot read.

pub fn rename(words: &mut [String], logged: &str, flag: &str) {
    words.iter_mut().filter(|word| *word == logged).for_each(|word| *word = flag.into());
}

/// Leaves one flag in place of all. It is repeated, which changes nothing.
pub fn replace_flags(words: &mut [String], long: &str, value: &str) {
    words[1..].fill(format!("--{long}={value}"));
}

/// Makes a line fail at the flag that would give its shape, rather than run the default one.
pub fn without_shape(words: &mut [String], long: &str) -> Vec<String> {
    replace_flags(words, long, "no shape, since MIOpen's log does not keep it");
    Vec::new()
}

/// The logger writes a flag for each axis that the input has. Each becomes `flag` with the whole shape.
pub fn gather_shape(words: &mut [String], flag: &str) -> bool {
    let place = |axis| words.iter().position(|word| word == axis).filter(|at| at + 1 < words.len());
    let places: Vec<_> = ["-n", "-c", "-D", "-H", "-W"].into_iter().filter_map(place).collect();
    let shape = Vec::from_iter(places.iter().map(|at| words[at + 1].as_str())).join("x");
    places.iter().for_each(|&at| [words[at], words[at + 1]] = [flag.into(), shape.clone()]);
    !places.is_empty()
}
