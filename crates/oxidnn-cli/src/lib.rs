//! The `oxidnn` command: it verifies and times MIOpenDriver command lines and whole logs of them.
//!
//! **Internal.** Only the command line is stable.

#[macro_use]
mod print;

mod bases;
mod cache;
mod devices;
mod driver;
mod explain;
mod log;
mod replay;
mod report;
mod selftest;
mod summary;
#[cfg(test)]
mod tests;
mod workload;

use std::ffi::OsString;
use std::io;
use std::path::Path;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use oxidnn_core::Error;
use oxidnn_core::device::DeviceName;

/// Why the command did not succeed.
#[derive(Debug)]
enum Failure {
    /// The command line, or a line of a log, makes no sense.
    Usage(String),
    /// A run or a check failed. An empty message means that it has been reported already.
    Run(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidArgument { .. } => Self::Usage(error.to_string()),
            _ => Self::Run(error.to_string()),
        }
    }
}

impl Failure {
    fn message(&self) -> &str {
        let (Self::Usage(message) | Self::Run(message)) = self;
        message
    }

    /// For an input file that cannot be read.
    fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Usage(format!("cannot read {}: {error}", path.display()))
    }

    /// For a file that cannot be written.
    fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Run(format!("cannot write {}: {error}", path.display()))
    }

    /// Success if `passed`, and else a failure that has been reported already.
    fn unless(passed: bool) -> Result<()> {
        if passed { Ok(()) } else { Err(Self::Run(String::new())) }
    }
}

type Result<T> = std::result::Result<T, Failure>;

/// Deep-learning primitives: verify and time MIOpenDriver command lines on an NVIDIA GPU or the CPU.
#[derive(Parser)]
#[command(name = "oxidnn", version, arg_required_else_help = true, subcommand_value_name = "COMMAND | BASE")]
struct Cli {
    /// auto, cpu or cuda[:N] [default: auto]
    #[arg(long, global = true)]
    device: Option<DeviceName>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run, verify and time each distinct command in logs or workload files
    Replay(replay::Replay),
    /// Show each solver's estimate for a command, or why it declines
    Explain {
        /// A base command and its flags; with --tune, each solution is timed too
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "BASE FLAGS")]
        words: Vec<String>,
    },
    /// Time the likely solutions of each command in the files, and store the results for later runs
    Tune(workload::Sources),
    /// Compile the kernels that the files need into the cache, so that later runs need no compiler
    Warm(workload::Sources),
    /// Show, export, import or clear the kernel cache and the tuning database
    Cache {
        #[command(subcommand)]
        action: Option<cache::Action>,
    },
    /// Check every solver against the reference on random problems
    Selftest(selftest::Settings),
    /// List the devices, and the compiler for GPU kernels
    Devices,
    #[command(external_subcommand)]
    Base(Vec<String>),
}

/// Switches that `replay` and every base command take.
#[derive(Args, Clone, Copy, Debug, Default)]
struct Switches {
    /// Time the likely solutions and take the fastest, rather than trusting estimates
    #[arg(long)]
    tune: bool,
    /// Pack the weights of forward passes ahead of time, as inference engines do
    #[arg(long)]
    prepack: bool,
    /// Allow fp32 inputs to be rounded to TF32
    #[arg(long)]
    tf32: bool,
    /// Rotate through enough buffers that nothing stays in the cache between calls
    #[arg(long)]
    cold: bool,
}

/// Runs a command line, the program's name first. Returns 0 if all is well, 1 if a run or a check failed, 2 for bad usage.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = Cli::command().after_help(bases::overview());
    let cli = match command.try_get_matches_from(arguments).and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let outcome = match cli.command {
        Command::Replay(replay) => replay.run(cli.device),
        Command::Explain { words } => explain::run(&words, cli.device),
        Command::Tune(sources) => cache::tune(&sources, cli.device),
        Command::Warm(sources) => cache::warm(&sources, cli.device),
        Command::Cache { action } => action.unwrap_or_default().run(),
        Command::Selftest(settings) => settings.run(cli.device),
        Command::Devices => devices::list(),
        Command::Base(words) => driver::run(&words, cli.device),
    };
    let Err(failure) = outcome else { return 0 };
    if !failure.message().is_empty() {
        tell!("error: {}", failure.message());
    }
    if matches!(failure, Failure::Usage(_)) { 2 } else { 1 }
}
