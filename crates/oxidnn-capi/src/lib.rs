//! MIOpen's C interface, over the public API of `oxidnn`.
//!
//! - [`abi`] turns a Rust signature into an exported function that checks its arguments, and into a line of the header.
//! - [`run`] takes a call from named pointers to a cached plan, and runs it on the handle's stream.
//! - [`functions`] holds the functions, one file for each family.
//!
//! # Safety
//! C's contract is taken on once, in [`abi::Param::from_c`]. Holding a value that came from there, such as an
//! [`abi::Data`] or an [`abi::Array`], is the caller's promise that it addresses as much as the other arguments say.

#![allow(non_snake_case, reason = "the library and its functions have MIOpen's names")]

#[macro_use]
mod abi;
mod enums;
mod failure;
mod functions;
#[cfg(test)]
mod header;
mod run;
mod shapes;
