//! Finding the commands in one line, whatever stands around them.

use super::words::{QUOTES, Words, list_continuation, list_items, shell_words};
use crate::bases::is_miopen_base;

const PROGRAM: &str = "MIOpenDriver";

/// What can stand directly in front of a command or of its program's path.
const SEPARATORS: [char; 10] = [',', ';', '|', '\t', '"', '\'', '`', '&', '(', '['];

/// Bases that are also common shell tools.
const SHELL_TOOLS: [&str; 2] = ["cat", "sum"];

/// What marks some words as a command.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// MIOpen's logger wrote them for a run.
    LoggedRun,
    /// It wrote them for a Find call, which only chooses a solver.
    LoggedFind,
    /// They follow the name of the driver, or ours.
    Program,
    /// They start a line or a cell.
    Bare,
    /// They stand amid other text, and may be something else.
    Doubtful,
}

/// A command as one line has it.
pub struct Found<'a> {
    pub origin: Origin,
    /// The base and its flags.
    pub words: Vec<String>,
    pub notices: Vec<String>,
    /// The text between the previous command and this one's program.
    pub before: &'a str,
    /// The text between this command and the next.
    pub after: &'a str,
}

pub fn has_command(line: &str) -> bool {
    !commands(line).is_empty()
}

/// Whether the line has the start of a command, which the next line may complete.
pub fn mentions_base(line: &str) -> bool {
    line.contains(PROGRAM) || line.split(|c| !is_word_char(c)).any(|word| word == "oxidnn" || is_miopen_base(word))
}

/// Whether a line without a command still resembles one: a mistyped base, say, or flags without any.
pub fn resembles_command(line: &str) -> bool {
    let names_program = line.contains(PROGRAM) || line.contains("oxidnn ");
    numeric_flags(line) >= if names_program { 1 } else { 3 } || line.contains(PROGRAM) && line.contains("Command [")
}

/// How many flags of one letter have a number for their value.
pub fn numeric_flags(line: &str) -> usize {
    let is_gap = |c: char| c.is_whitespace() || SEPARATORS.contains(&c);
    let words = || line.split(is_gap).filter(|word| !word.is_empty());
    let is_flag = |word: &str| matches!(word.as_bytes(), [b'-', letter] if letter.is_ascii_alphabetic());
    let is_pair = |(flag, value): &(&str, &str)| is_flag(flag) && value.starts_with(|c: char| c.is_ascii_digit());
    if line.contains('-') { words().zip(words().skip(1)).filter(is_pair).count() } else { 0 }
}

pub fn commands(line: &str) -> Vec<Found<'_>> {
    let mut scan = Scan { line, found: Vec::new(), previous_end: 0 };
    let mut start = 0;
    for piece in line.split(PROGRAM) {
        // Processes that share a log sometimes write into each other's lines.
        let own = ["MIOpen(", "MIOpen:"].iter().filter_map(|prefix| piece.find(prefix)).min().unwrap_or(piece.len());
        if start > 0 {
            scan.after_program(start, start + own);
        }
        scan.without_program(start.max(scan.previous_end), start + own);
        start += piece.len() + PROGRAM.len();
    }
    scan.found
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// `text` without the path or the word that ends it.
fn without_last_word(text: &str) -> &str {
    text.trim_end_matches(|c: char| !c.is_whitespace() && !SEPARATORS.contains(&c))
}

/// Splits `text` before its last word, which may be an item of a list.
fn split_last_word(text: &str) -> (&str, &str) {
    let text = text.trim_end_matches(|c: char| c.is_whitespace() || c == ',' || QUOTES.contains(&c));
    text.split_at(without_last_word(text).len())
}

/// What `gap`, the text in front of a base, makes of it, and the part of `gap` before any program.
fn classify<'a>(gap: &'a str, base: &str) -> Option<(Origin, &'a str)> {
    let (mut before, mut word) = split_last_word(gap);
    // As in `train.py --model rnn --dropout 0.5`.
    if word.starts_with('-') && word.contains(|c: char| c.is_ascii_alphabetic()) && !word.starts_with("--device=") {
        return None;
    }
    if word.starts_with("--device=") {
        (before, word) = split_last_word(before);
    } else if let (earlier, "--device") = split_last_word(before) {
        (before, word) = split_last_word(earlier);
    }
    let program = word.to_lowercase();
    let program = program.trim_end_matches([':', '}']).trim_end_matches(".exe");
    if program.ends_with("oxidnn") || program.ends_with("driver") {
        return Some((Origin::Program, before));
    }
    let cell = gap.rsplit(SEPARATORS).next().unwrap_or(gap);
    let starts_cell = !cell.contains(|c: char| c.is_alphabetic() && c != 'x');
    Some((if starts_cell && !SHELL_TOOLS.contains(&base) { Origin::Bare } else { Origin::Doubtful }, gap))
}

struct Scan<'a> {
    line: &'a str,
    found: Vec<Found<'a>>,
    /// Where the last command ends.
    previous_end: usize,
}

impl<'a> Scan<'a> {
    /// Adds a command that was read from text which ends at `end`.
    fn add(&mut self, origin: Origin, before: &'a str, Words { words, rest, notices }: Words, end: usize) {
        if let Some(previous) = self.found.last_mut() {
            previous.after = before;
        }
        self.previous_end = end - rest.len();
        self.found.push(Found { origin, words, notices, before, after: &self.line[self.previous_end..] });
    }

    /// Looks for a command in `start..end`, which follows the driver's name.
    fn after_program(&mut self, start: usize, end: usize) {
        let text = &self.line[start..end];
        let text = text.strip_prefix(".exe").unwrap_or(text);
        if !text.starts_with(|c: char| c.is_whitespace() || c == ':' || QUOTES.contains(&c)) {
            return;
        }
        let read = match list_continuation(text) {
            Some(items) => list_items(items),
            None => shell_words(text.trim_start_matches([':', '\'', '"'])),
        };
        // "MIOpenDriver conv is slow" is prose, but a mistyped base or a lost dash makes a bad command.
        let is_flag_or_value = |word: &String| word.starts_with('-') || word.parse::<u64>().is_ok();
        let is_command = match &read.words[..] {
            [base] => is_miopen_base(base),
            [base, flags @ ..] if is_miopen_base(base) => {
                flags.iter().any(|word| word.starts_with('-')) || flags.iter().take(2).any(is_flag_or_value)
            }
            [base, flag, _, ..] => !base.starts_with('-') && flag.len() > 1 && flag.starts_with('-'),
            _ => false,
        };
        if !is_command {
            return;
        }
        let before = without_last_word(&self.line[self.previous_end..start - PROGRAM.len()]);
        let origin = match before.rsplit_once("Command [") {
            Some((_, function)) if function.starts_with("LogCmdFind") => Origin::LoggedFind,
            Some(_) => Origin::LoggedRun,
            None => Origin::Program,
        };
        // The logger always writes flags, so a line of its own without any was cut short.
        if origin == Origin::Program || read.words.len() > 1 {
            self.add(origin, before, read, end);
        }
    }

    /// Looks in `start..end` for each base that a flag follows.
    fn without_program(&mut self, mut start: usize, end: usize) {
        while let Some(skipped) = self.line[start..end].find(is_word_char) {
            let at = start + skipped;
            let text = &self.line[start + skipped..end];
            let (base, rest) = text.split_at(text.find(|c| !is_word_char(c)).unwrap_or(text.len()));
            start = at + base.len();

            let items = list_continuation(rest);
            let next = items.map_or(rest, |items| items.trim_start().trim_start_matches(QUOTES));
            let flag =
                next.trim_start().strip_prefix('-').filter(|flag| flag.starts_with(|c: char| !c.is_whitespace()));
            let has_flag = flag.is_some() && (items.is_some() || rest.starts_with(char::is_whitespace));
            let is_in_path = self.line[..at].ends_with(['/', '\\', '.', '-']);
            if !(has_flag || rest.trim_start().is_empty()) || is_in_path || !is_miopen_base(base) {
                continue;
            }
            let gap = &self.line[self.previous_end..at];
            let Some((origin, before)) = classify(gap, base) else { continue };
            if !has_flag && (origin != Origin::Program || gap.contains(PROGRAM)) {
                continue;
            }
            if !self.found.is_empty() && gap.contains('#') {
                return;
            }
            let mut read = items.map_or_else(|| shell_words(text), list_items);
            if items.is_some() {
                read.words.insert(0, base.to_owned());
            }
            self.add(origin, before, read, end);
            start = start.max(self.previous_end);
        }
    }
}
