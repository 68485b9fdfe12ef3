//! The one error type.

use std::fmt::Display;

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that rejects its arguments has written nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is out of range, or does not agree with another.
    #[error("{name} must be {expected}, got {value}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The argument.
        name: String,
        /// What would have been accepted.
        expected: String,
        /// The offending value.
        value: String,
    },
    /// The problem is valid, but no solver that the options allow can run it.
    #[error("no solver can run this problem: {}", reasons.join("; "))]
    #[non_exhaustive]
    NoSolver {
        /// Each solver's name and why it declined.
        reasons: Vec<String>,
    },
    /// The device has too little free memory. A run that fails so may have written part of its outputs.
    #[error("out of memory on {device}: {bytes} bytes are needed, {available} are free")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device.
        device: String,
        /// What was asked for.
        bytes: usize,
        /// What was free.
        available: usize,
    },
    /// A device, or a library that it needs, is missing.
    #[error("{what} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// What is missing.
        what: String,
        /// Why, and what to do about it.
        reason: String,
    },
    /// The GPU's driver or compiler reported a failure.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Backend {
        /// What was being done.
        call: String,
        /// The driver's or compiler's words.
        message: String,
    },
}

/// An [`Error::InvalidArgument`] that reads "`name` must be `expected`, got `value`".
pub fn invalid(name: impl Display, expected: impl Display, value: impl Display) -> Error {
    Error::InvalidArgument { name: name.to_string(), expected: expected.to_string(), value: value.to_string() }
}

/// Fails with [`invalid`] unless `holds`. Nothing is formatted when it does.
pub fn require(holds: bool, name: impl Display, expected: impl Display, value: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid(name, expected, value)) }
}

/// An [`Error::OutOfMemory`].
pub fn out_of_memory(device: impl Display, bytes: usize, available: usize) -> Error {
    Error::OutOfMemory { device: device.to_string(), bytes, available }
}

/// An [`Error::Unavailable`].
pub fn unavailable(what: impl Display, reason: impl Display) -> Error {
    Error::Unavailable { what: what.to_string(), reason: reason.to_string() }
}

/// An [`Error::Backend`].
pub fn backend(call: impl Display, message: impl Display) -> Error {
    Error::Backend { call: call.to_string(), message: message.to_string() }
}
