//! Ops that reduce some axes to one element.

pub mod kthvalue;
pub mod reduce;

use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] = &[reduce::OP, kthvalue::OP];
