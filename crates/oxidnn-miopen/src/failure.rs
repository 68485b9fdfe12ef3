//! How a command line fails.

use std::io;
use std::path::Path;

use oxidnn_core::Error;

/// Why the command did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// The command line, or a line of a log, makes no sense.
    Usage(String),
    /// A run or a check failed. An empty message means that it has been reported already.
    Run(String),
    /// The line only asks for help, which is a failure in a file.
    Help(clap::Error),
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
    /// What to tell the user.
    pub fn message(&self) -> &str {
        match self {
            Self::Usage(message) | Self::Run(message) => message,
            Self::Help(_) => "it only asks for help",
        }
    }

    /// For an input file that cannot be read.
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Usage(format!("cannot read {}: {error}", path.display()))
    }

    /// For a file that cannot be written.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Run(format!("cannot write {}: {error}", path.display()))
    }

    /// Success if `passed`, and else a failure that has been reported already.
    pub fn unless(passed: bool) -> Result<()> {
        if passed { Ok(()) } else { Err(Self::Run(String::new())) }
    }
}

/// The result of parsing or running a command line.
pub type Result<T> = std::result::Result<T, Failure>;
