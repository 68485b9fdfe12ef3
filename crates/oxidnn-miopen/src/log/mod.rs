//! Reading driver commands out of logs and command files, as people really paste them.

mod commands;
mod counts;
mod encoding;
mod lines;
mod table;
#[cfg(test)]
mod tests;
mod words;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, Read};

use self::commands::{Found, Origin};
use self::counts::Doubt;
use self::table::Header;
use crate::driver::Switches;
use crate::{bases, text};

/// Several times what a command with every flag has.
const MOST_WORDS: usize = 1000;

const COMMENTED_OUT: &str = "a command after # is a comment, and is skipped";
const NO_BASE: &str = "this resembles a command, but lacks a known base or its flags, and is skipped";
const AMID_TEXT: &str = "this resembles a command amid other text, but is not a valid one, and is skipped";
const WRAPPED: &str = "these flags belong to no command; if they continue the line above, end that with a backslash";

/// A distinct command of a log.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// Where it first stands, from 1.
    pub line: usize,
    /// How often it runs, the counts beside its lines included.
    pub count: u64,
    /// Whether a Find call logged it. That adds nothing to the count.
    pub is_searched: bool,
    /// The base and its flags in the driver's terms, or why they cannot be had.
    pub words: Result<Vec<String>, String>,
    /// What was assumed in reading it.
    pub notices: Vec<String>,
}

/// Something to say about several lines, once.
pub struct Remark {
    /// The first of them, which the message is about.
    pub line: usize,
    /// What to say.
    pub message: String,
    /// How many there are.
    pub lines: usize,
    kind: &'static str,
}

/// What a log holds.
#[derive(Default)]
pub struct Log {
    /// The distinct commands, in order.
    pub entries: Vec<Entry>,
    /// The lines that were skipped, or whose counts are in doubt.
    pub remarks: Vec<Remark>,
    /// The first line with bytes that do not decode.
    pub garbled_line: Option<usize>,
}

/// Reads a whole log. Memory grows only with the number of distinct commands.
pub fn read(source: impl Read) -> io::Result<Log> {
    let mut reader = Reader::default();
    lines::for_each(text::decoded(source), |number, line| {
        reader.line = number;
        match line {
            Some(line) => reader.read_line(line),
            None => reader.refuse(format!("a line with a command in it must be at most {} bytes long", lines::LONGEST)),
        }
    })?;
    for tally in reader.tallies.values().filter(|tally| tally.is_logged) {
        reader.log.entries[tally.entry].count -= tally.echoes;
    }
    Ok(reader.log)
}

/// Where a command is among the entries, and how it occurs.
struct Tally {
    entry: usize,
    is_logged: bool,
    /// MIOpen logs a recurrent layer twice: as usual, and bare on standard output. This counts the bare lines.
    echoes: u64,
}

#[derive(Default)]
struct Reader {
    log: Log,
    tallies: HashMap<Vec<String>, Tally>,
    /// The number of the line that is being read.
    line: usize,
    previous_had_command: bool,
    header: Option<Header>,
    /// The faults of encoding that have an entry, since one says all.
    encoding_faults: Vec<&'static str>,
}

impl Reader {
    fn refuse(&mut self, why: impl Into<String>) {
        let words = Err(why.into());
        self.log.entries.push(Entry { line: self.line, count: 1, is_searched: false, words, notices: Vec::new() });
    }

    fn remark(&mut self, kind: &'static str, message: impl Into<String>) {
        match self.log.remarks.iter_mut().find(|remark| remark.kind == kind) {
            Some(remark) => remark.lines += 1,
            None => self.log.remarks.push(Remark { line: self.line, message: message.into(), lines: 1, kind }),
        }
    }

    fn read_line(&mut self, original: &str) {
        let mut line = Cow::Borrowed(original);
        if text::is_garbled(original) {
            self.log.garbled_line.get_or_insert(self.line);
            // NULs do no harm around a command. A log that was truncated while open starts with some.
            line = original.trim_matches('\0').replace('\0', " ").into();
        }
        let line = &*line;
        let follows_command = std::mem::take(&mut self.previous_had_command);
        let row = self.header.as_ref().and_then(|header| header.split(line));
        let found = commands::commands(row.map_or(line, |(_, command)| command));
        let Some(first) = found.first() else { return self.read_other_line(original, follows_command) };
        if lines::is_comment(line) {
            return self.remark(COMMENTED_OUT, COMMENTED_OUT);
        }

        let before = first.before;
        for command in found {
            let count = match row {
                Some((count, _)) => counts::in_column(count),
                None => counts::around(before, command.after, self.header.is_some()),
            };
            self.add(command, count);
        }
    }

    /// A line without a command is a header, a fault, or some other output.
    fn read_other_line(&mut self, line: &str, follows_command: bool) {
        if let Some(fault) = encoding::hidden_command(line) {
            if !self.encoding_faults.contains(&fault) {
                self.encoding_faults.push(fault);
                self.refuse(fault);
            }
        } else if follows_command && line.trim_start().starts_with('-') && commands::numeric_flags(line) > 0 {
            self.refuse(WRAPPED);
        } else if !lines::is_comment(line) && commands::resembles_command(line) {
            self.remark(NO_BASE, NO_BASE);
        } else if let Some(header) = Header::parse(line) {
            self.header = Some(header);
        }
    }

    fn add(&mut self, Found { origin, mut words, mut notices, .. }: Found, count: Result<u64, Doubt>) {
        let is_valid = |words| self.tallies.contains_key(words) || bases::parse(words, Switches::default()).is_ok();
        if origin == Origin::Doubtful && (words.len() > MOST_WORDS || !is_valid(&words)) {
            return self.remark(AMID_TEXT, AMID_TEXT);
        }
        self.previous_had_command = true;
        if words.len() > MOST_WORDS {
            return self.refuse(format!("a command must have at most {MOST_WORDS} words"));
        }
        if words.iter().any(|word| text::is_garbled(word)) {
            return self.refuse(format!("this command does not decode: {}", text::NOT_TEXT));
        }

        let is_logged = matches!(origin, Origin::LoggedRun | Origin::LoggedFind);
        if let (true, Ok((base, _))) = (is_logged, bases::find(&words[0])) {
            notices.extend((base.from_logger)(&mut words));
        }
        let count = match count {
            _ if origin == Origin::LoggedFind => 0,
            Ok(count) => count,
            Err(Doubt { assumed, text, why }) => {
                self.remark(why, format!("'{text}' {why}"));
                assumed
            }
        };

        let may_be_echo = !is_logged && origin != Origin::Program && words[0].starts_with("rnn");
        let entries = &mut self.log.entries;
        let tally = self.tallies.entry(words).or_insert_with_key(|words| {
            entries.push(Entry { line: self.line, count: 0, is_searched: false, words: Ok(words.clone()), notices });
            Tally { entry: entries.len() - 1, is_logged: false, echoes: 0 }
        });
        let entry = &mut entries[tally.entry];
        entry.count = entry.count.saturating_add(count);
        entry.is_searched |= origin == Origin::LoggedFind;
        tally.is_logged |= is_logged;
        if may_be_echo {
            tally.echoes = tally.echoes.saturating_add(count);
        }
    }
}
