//! Ops that reduce some axes to one element.

pub mod kthvalue;
pub mod reduce;
