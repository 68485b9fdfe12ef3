//! Why a call failed, and how C hears of it.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use oxidnn::Error;

use crate::enums::Status;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// Turns `BadParm` into the status on which callers fall back to separate calls.
    pub fn into_unsupported(self) -> Self {
        if self.status == Status::BadParm { Self { status: Status::UnsupportedOp, ..self } } else { self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidArgument { .. } => Status::BadParm,
            Error::NoSolver { .. } => Status::UnsupportedOp,
            Error::OutOfMemory { .. } => Status::AllocFailed,
            Error::Unavailable { .. } => Status::NotInitialized,
            _ => Status::UnknownError,
        };
        Self::new(status, error)
    }
}

/// A `BadParm` that reads "`name` must be `expected`, got `value`".
#[cold]
pub fn bad(name: impl Display, expected: impl Display, value: impl Display) -> Failure {
    Failure::new(Status::BadParm, format_args!("{name} must be {expected}, got {value}"))
}

/// Fails with [`bad`] unless `holds`.
#[inline]
pub fn require(holds: bool, name: impl Display, expected: impl Display, value: impl Display) -> Result {
    if holds { Ok(()) } else { Err(bad(name, expected, value)) }
}

/// Fails unless a buffer of `bytes` holds `needed`.
pub fn require_room(name: &str, bytes: usize, needed: usize) -> Result {
    require(bytes >= needed, name, format_args!("at least {needed} bytes"), bytes)
}

/// `values`, with `padding` up to `length`. A plain `resize` would abort the process if memory ran out.
pub fn padded<T: Clone>(mut values: Vec<T>, length: usize, padding: T) -> Result<Vec<T>> {
    if values.try_reserve_exact(length.saturating_sub(values.len())).is_err() {
        let bytes = length.saturating_mul(size_of::<T>());
        return Err(Failure::new(Status::AllocFailed, format_args!("out of memory on cpu: {bytes} bytes are needed")));
    }
    values.resize(length, padding);
    Ok(values)
}

pub fn not_implemented(what: impl Display) -> Failure {
    Failure::new(Status::NotImplemented, format_args!("{what} is not supported"))
}

thread_local! {
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

/// This thread's last failure, valid until its next one.
pub fn last_message() -> *const c_char {
    LAST_MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function. No panic gets past it.
pub fn guard(function: &str, body: impl FnOnce() -> Result) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Success,
        Ok(Err(failure)) => report(function, failure),
        Err(_) => report(function, Failure::new(Status::InternalError, "the library panicked, which is a bug in it")),
    }
}

#[cold]
fn report(function: &str, Failure { status, message }: Failure) -> Status {
    let message = format!("{function}: {message}").replace('\0', "");
    // MIOpen's levels 1 and 2 are below that of errors.
    if !std::env::var("MIOPEN_LOG_LEVEL").is_ok_and(|level| level == "1" || level == "2") {
        let _ = std::io::stderr().write_all(format!("MIOpen Error: {message}\n").as_bytes());
    }
    let _ = LAST_MESSAGE.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}

#[test]
fn a_panic_becomes_a_status_and_a_message() {
    assert_eq!(guard("f", || panic!("on purpose")), Status::InternalError);
    assert!(LAST_MESSAGE.with_borrow(|message| message.to_bytes().starts_with(b"f: the library panicked")));
}
