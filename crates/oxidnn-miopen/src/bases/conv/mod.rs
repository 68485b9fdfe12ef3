//! `conv`.

#[cfg(feature = "parser")]
pub mod parse;
pub mod print;
