//! Reading a command line by a table of flags.

use std::cell::RefCell;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, FromArgMatches};
use oxidnn_core::device::DeviceName;
use oxidnn_core::tensor::DType;

use crate::flag::{Flag, Kind};
use crate::{Failure, Result};

impl Flag {
    /// One table of `flags`. Where they share a name or a letter, the first keeps it.
    pub(super) fn merged<'a>(flags: impl Iterator<Item = &'a Self>) -> Vec<Self> {
        let mut table: Vec<Self> = Vec::new();
        for flag in flags {
            if table.iter().all(|known| known.long != flag.long) {
                let taken = table.iter().any(|known| known.short == flag.short);
                table.push(Self { short: if taken { ' ' } else { flag.short }, ..*flag });
            }
        }
        table
    }

    /// Whether `word`, which is `-s` or `--long`, names this flag.
    pub(super) fn is_named(&self, word: &str) -> bool {
        match word.strip_prefix("--") {
            Some(long) => long == self.long,
            None => word.chars().eq(['-', self.short]),
        }
    }

    /// Whether its value can have a comma in it.
    pub fn takes_list(&self) -> bool {
        let is_name =
            ["mode", "layout", "solution", "type", "activation", "reduce"].iter().any(|end| self.long.ends_with(end));
        self.kind == Kind::Text && !is_name
    }

    fn arg(&self) -> Arg {
        let long = self.long;
        let kind = self.kind;
        let check = move |value: &str| match kind {
            // MIOpen's own scripts pass an empty bias flag.
            Kind::Integer if long == "bias" && value.is_empty() => Ok("0".into()),
            Kind::Integer => value
                .parse::<i64>()
                .map(|_| value.to_owned())
                .map_err(|why| format!("not a whole number that fits ({why})")),
            Kind::Float if !value.parse::<f64>().is_ok_and(f64::is_finite) => Err("not a finite number".into()),
            _ => Ok(value.to_owned()),
        };
        let help = if self.is_ignored { format!("No effect: {}", self.help) } else { self.help.into() };
        let name = match kind {
            Kind::Integer => "N",
            Kind::Float => "X",
            Kind::Text => "TEXT",
        };
        let arg =
            Arg::new(long).long(long).short(Some(self.short).filter(|&short| short != ' ')).help(help).value_name(name);
        let arg = arg.allow_hyphen_values(true).value_parser(check);
        if self.default.is_empty() { arg } else { arg.default_value(self.default) }
    }
}

/// Switches that `replay` and every base command take.
#[derive(Args, Clone, Copy, Debug, Default)]
pub struct Switches {
    /// Time the likely solutions and take the fastest, rather than trusting estimates
    #[arg(long)]
    pub tune: bool,
    /// Pack the weights of forward passes ahead of time, as inference engines do
    #[arg(long)]
    pub prepack: bool,
    /// Allow fp32 inputs to be rounded to TF32
    #[arg(long)]
    pub tf32: bool,
    /// Rotate through enough buffers that nothing stays in the cache between calls
    #[arg(long)]
    pub cold: bool,
    /// A whole file's `--winograd`. On a line it is one of the base's flags, since it may have a value there.
    #[arg(skip)]
    pub winograd: bool,
}

/// Whether a base's suffix names two types.
pub fn is_mixed(word: &str) -> bool {
    word.ends_with("fp16fp32")
}

/// A parsed command line. Flags are asked for by their long names. Asking for one that the base does not declare is a
/// bug, and fails the tests.
pub struct Flags {
    /// What the base's suffix names.
    pub dtype: DType,
    /// Whether the suffix goes on to name fp32.
    pub mixed: bool,
    pub switches: Switches,
    table: Vec<Flag>,
    matches: ArgMatches,
    notices: RefCell<Vec<String>>,
}

impl Flags {
    /// Parses `words`, the base first.
    pub(super) fn parse(words: &[String], dtype: DType, table: Vec<Flag>, outer: Switches) -> Result<Self> {
        let device = Arg::new("device")
            .long("device")
            .help("auto, cpu, cuda[:N] or hip[:N]")
            .value_parser(|name: &str| name.parse::<DeviceName>());
        let command = clap::Command::new(format!("oxidnn {}", words[0])).args(table.iter().map(Flag::arg)).arg(device);
        let command = Switches::augment_args(command).about(None).args_override_self(true).no_binary_name(true);

        let mut notices = Vec::new();
        let matches = match command.try_get_matches_from(as_miopen_reads(&words[1..], &mut notices)) {
            Ok(matches) => matches,
            Err(help) if help.kind() == ErrorKind::DisplayHelp => return Err(Failure::Help(help)),
            Err(error) => return Err(Failure::Usage(one_line(&error))),
        };
        let own = Switches::from_arg_matches(&matches).unwrap_or_default();
        let switches = Switches {
            tune: own.tune || outer.tune,
            prepack: own.prepack || outer.prepack,
            tf32: own.tf32 || outer.tf32,
            cold: own.cold || outer.cold,
            winograd: outer.winograd,
        };
        let mixed = is_mixed(&words[0]);
        let flags = Self { dtype, mixed, switches, table, matches, notices: RefCell::new(notices) };
        for flag in flags.table.iter().filter(|flag| flag.is_ignored && flags.text(flag.long) != flag.default) {
            flags.notice(format!("{} has no effect here: {}", flags.display_name(flag.long), flag.help));
        }
        Ok(flags)
    }

    /// `--long (-s)`, for messages.
    pub fn display_name(&self, long: &str) -> String {
        match self.table.iter().find(|flag| flag.long == long && flag.short != ' ') {
            Some(flag) => format!("--{long} (-{})", flag.short),
            None => format!("--{long}"),
        }
    }

    /// Whether the base declares the flag, for code that several bases share.
    pub fn has(&self, long: &str) -> bool {
        self.table.iter().any(|flag| flag.long == long)
    }

    /// Whether the command line has the flag.
    pub fn given(&self, long: &str) -> bool {
        debug_assert!(self.has(long), "the base does not declare --{long}");
        self.matches.value_source(long) == Some(ValueSource::CommandLine)
    }

    /// The value, or the default, or nothing.
    pub fn text(&self, long: &str) -> &str {
        debug_assert!(self.has(long), "the base does not declare --{long}");
        self.matches.get_one::<String>(long).map_or("", String::as_str)
    }

    /// An integer flag's value, or 0 if it has none.
    pub fn integer(&self, long: &str) -> i64 {
        self.text(long).parse().unwrap_or(0)
    }

    /// A float flag's value, or 0 if it has none.
    pub fn float(&self, long: &str) -> f64 {
        self.text(long).parse().unwrap_or(0.0)
    }

    /// Any 64-bit value, such as a seed. Its flag is declared as text if it may be 2^63 or more.
    pub fn unsigned(&self, long: &str) -> Result<u64> {
        self.text(long).parse().map_err(|_| self.refuse(long, "a whole number from 0 to 2^64 - 1"))
    }

    pub fn is_on(&self, long: &str) -> bool {
        self.integer(long) != 0
    }

    /// An integer that must be in `range`.
    pub fn within(&self, long: &str, range: std::ops::RangeInclusive<usize>) -> Result<usize> {
        let expected = match range.end() {
            &usize::MAX => format!("at least {}", range.start()),
            end => format!("from {} to {end}", range.start()),
        };
        usize::try_from(self.integer(long))
            .ok()
            .filter(|value| range.contains(value))
            .ok_or_else(|| self.refuse(long, expected))
    }

    /// An integer that must be `least` or more.
    pub fn at_least(&self, long: &str, least: usize) -> Result<usize> {
        self.within(long, least..=usize::MAX)
    }

    /// A value that names a variant of an enum, if the flag has one.
    pub fn named<T: std::str::FromStr<Err = oxidnn_core::Error>>(&self, long: &str) -> Result<Option<T>> {
        let parsed = Some(self.text(long)).filter(|text| !text.is_empty()).map(str::parse).transpose();
        parsed.map_err(|why| Failure::Usage(format!("{}: {why}", self.display_name(long))))
    }

    /// "`--flag` must be `expected`, got its value".
    pub fn refuse(&self, long: &str, expected: impl std::fmt::Display) -> Failure {
        oxidnn_core::invalid(self.display_name(long), expected, self.text(long)).into()
    }

    /// Tells the user something in one line, and goes on.
    pub fn notice(&self, notice: impl Into<String>) {
        self.notices.borrow_mut().push(notice.into());
    }

    pub(super) fn device(&self) -> Option<DeviceName> {
        self.matches.get_one("device").copied()
    }

    pub(super) fn into_notices(self) -> Vec<String> {
        self.notices.into_inner()
    }
}

/// Whether a word is a flag whose value is the next word, with which `following` starts.
pub(crate) fn takes_value(word: &str, following: &str) -> bool {
    if word == "--winograd" {
        return following.trim_start().starts_with(|c: char| c.is_ascii_digit());
    }
    let is_switch = ["--tune", "--prepack", "--tf32", "--cold", "--help", "-h", "-?"].contains(&word);
    let is_flag = word.starts_with("--") || word.starts_with('-') && word.len() == 2 || is_long_with_one_dash(word);
    is_flag && !is_switch && !word.contains('=')
}

fn is_long_with_one_dash(word: &str) -> bool {
    let name = word.strip_prefix('-').unwrap_or("");
    name.len() > 1
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphabetic() || c == '_')
}

/// MIOpenDriver takes `-?` for help, and reads only the first letter of a word with one dash.
fn as_miopen_reads(words: &[String], notices: &mut Vec<String>) -> Vec<String> {
    let mut next_is_value = false;
    let read = |(index, word): (usize, &String)| {
        let is_value = next_is_value;
        next_is_value = !is_value && takes_value(word, words.get(index + 1).map_or("", String::as_str));
        match word.as_str() {
            _ if is_value => word.clone(),
            "-?" => "--help".into(),
            "--winograd" if !next_is_value => "--winograd=1".into(),
            _ if is_long_with_one_dash(word) => {
                notices.push(format!("{word} is read as {}, as MIOpenDriver reads it", &word[..2]));
                word[..2].into()
            }
            _ => word.clone(),
        }
    };
    words.iter().enumerate().map(read).collect()
}

/// clap's message and its tip, without the usage.
fn one_line(error: &clap::Error) -> String {
    let rendered = error.render().to_string();
    let lines =
        rendered.lines().map(str::trim).take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.contains("as a value")).collect();
    lines.join("; ").trim_start_matches("error: ").replace("unexpected argument", "unknown flag or stray word")
}
