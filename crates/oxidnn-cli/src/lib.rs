//! The `oxidnn` command: it verifies and times MIOpenDriver command lines and whole logs of them.
//!
//! **Internal.** Only the command line is stable.

#[macro_use]
mod print;

mod cache;
mod calibrate;
mod devices;
mod driver;
mod explain;
mod interrupt;
mod output;
mod replay;
mod report;
mod selftest;
mod summary;
#[cfg(test)]
mod tests;
mod workload;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use oxidnn_miopen::{Failure, Result, bases, log, text};

use crate::driver::{Job, Switches};

/// Deep-learning primitives: verify and time MIOpenDriver command lines on a GPU or the CPU.
#[derive(Parser)]
#[command(name = "oxidnn", version, arg_required_else_help = true, subcommand_value_name = "COMMAND | BASE")]
struct Cli {
    #[command(flatten)]
    device: devices::DeviceFlags,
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
    /// Fit the estimates to this GPU in about a minute, so that plans choose well without tuning
    Calibrate(calibrate::Settings),
    /// Show, export, import or clear the kernel cache and the tuning database
    Cache {
        #[command(subcommand)]
        action: Option<cache::Action>,
    },
    /// Check every solver against the reference, on random problems and under stress
    Selftest(selftest::Settings),
    /// List the devices, and the compiler for GPU kernels
    Devices,
    #[command(external_subcommand)]
    Base(Vec<String>),
}

/// The job for the command line's own base and flags. It prints the notices.
fn job(words: &[String]) -> Result<Job> {
    let job = bases::parse(words, Switches::default())?;
    job.notices.iter().for_each(|notice| tell!("note: {notice}"));
    Ok(job)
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
        Command::Explain { words } => job(&words).and_then(|job| explain::run(&job, cli.device)),
        Command::Tune(sources) => cache::tune(&sources, cli.device),
        Command::Warm(sources) => cache::warm(&sources, cli.device),
        Command::Calibrate(settings) => settings.run(cli.device),
        Command::Cache { action } => action.unwrap_or_default().run(),
        Command::Selftest(settings) => settings.run(cli.device),
        Command::Devices => devices::list(cli.device),
        Command::Base(words) => job(&words).and_then(|job| driver::run(&words, &job, cli.device)),
    };
    outcome.map_or_else(|failure| report_failure(&failure), |()| 0)
}

/// Prints a failure, and returns the exit status.
fn report_failure(failure: &Failure) -> u8 {
    match failure {
        Failure::Help(help) => drop(help.print()),
        _ if failure.message().is_empty() => {}
        _ => tell!("error: {}", failure.message()),
    }
    match failure {
        Failure::Help(_) => 0,
        Failure::Run(_) => 1,
        Failure::Usage(_) => 2,
    }
}
