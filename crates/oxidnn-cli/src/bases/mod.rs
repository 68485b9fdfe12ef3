//! The base commands: for each, a flag table and MIOpenDriver's output lines.

mod activ;
mod adam;
mod bnorm;
mod cat;
mod conv;
mod conv_layer;
mod conv_lines;
mod ctc;
mod dropout;
mod fusion;
mod gemm;
mod getitem;
mod glu;
mod kthvalue;
mod logged;
mod lrn;
mod multi_margin;
mod norm;
mod pool;
mod prelu;
mod reduce;
mod releases;
mod rnn;
mod rope;
mod soft_margin;
mod softmax;
mod tensorop;

use oxidnn_core::tensor::DType;

use crate::driver::{Base, Job, Switches, is_mixed};
use crate::{Failure, Result};

pub const BASES: &[&Base] = &[
    &conv::BASE,
    &fusion::CBA_INFER,
    &fusion::CA_INFER,
    &bnorm::BASE,
    &pool::BASE,
    &gemm::BASE,
    &softmax::BASE,
    &norm::LAYER,
    &norm::ADD_LAYER,
    &norm::T5_LAYER,
    &norm::GROUP,
    &activ::BASE,
    &glu::BASE,
    &tensorop::BASE,
    &dropout::BASE,
    &rope::BASE,
    &prelu::BASE,
    &cat::BASE,
    &adam::ADAM,
    &adam::ADAMW,
    &adam::TRANSFORMERS,
    &adam::AMP_ADAM,
    &adam::AMP_ADAMW,
    &adam::AMP_TRANSFORMERS,
    &reduce::REDUCE,
    &reduce::CALCULATION,
    &reduce::EXTREME,
    &reduce::SUM,
    &reduce::ARGMAX,
    &kthvalue::BASE,
    &rnn::RNN,
    &rnn::RNN_SEQ,
    &soft_margin::BASE,
    &multi_margin::BASE,
    &ctc::BASE,
    &getitem::BASE,
    &lrn::BASE,
];

/// `None` for the types that MIOpen can name and we cannot compute in.
const SUFFIXES: [(&str, Option<DType>); 12] = [
    ("", Some(DType::F32)),
    ("fp32", Some(DType::F32)),
    ("fp16", Some(DType::F16)),
    ("bfp16", Some(DType::BF16)),
    ("int8", Some(DType::I8)),
    ("fp64", Some(DType::F64)),
    // Only the logger writes these two.
    ("fp", Some(DType::F32)),
    ("f16", Some(DType::BF16)),
    ("fp8", None),
    ("bfp8", None),
    ("fp16fp32", Some(DType::F16)),
    ("bfp16fp32", Some(DType::BF16)),
];

/// Splits a word into one of MIOpen's bases and its suffix.
fn split(word: &str) -> Option<(&'static Base, (&'static str, Option<DType>))> {
    // What MIOpen's logger calls bf16 for these two alone.
    let word =
        [("catf16", "catbfp16"), ("getitemf16", "getitembfp16")].iter().find(|it| it.0 == word).map_or(word, |it| it.1);
    let suffix_of = |name: &str| SUFFIXES.into_iter().find(|(suffix, _)| word.strip_prefix(name) == Some(suffix));
    BASES.iter().find_map(|&base| Some((base, suffix_of(base.name)?)))
}

pub fn is_miopen_base(word: &str) -> bool {
    split(word).is_some()
}

/// The base that a word such as `convfp16` names, and its type.
pub fn find(word: &str) -> Result<(&'static Base, DType)> {
    let names = || BASES.iter().map(|base| base.name).collect::<Vec<_>>().join(", ");
    let Some((base, (suffix, dtype))) = split(word) else {
        return Err(Failure::Usage(format!(
            "unknown command '{word}'; the base commands are {}, and --help lists the others",
            names()
        )));
    };
    match dtype.filter(|_| base.name == bnorm::BASE.name || !is_mixed(word)) {
        Some(dtype) => Ok((base, dtype)),
        None => Err(Failure::Usage(format!("{word}: the type {suffix} is not supported"))),
    }
}

/// The job for a base and its flags.
pub fn parse(words: &[String], switches: Switches) -> Result<Job> {
    let (base, dtype) = find(words.first().map_or("", String::as_str))?;
    let mut notices = Vec::new();
    let mut job = base.job(&releases::respell(base.name, words, &mut notices), dtype, switches)?;
    job.notices.extend(notices);
    Ok(job)
}

/// For `--help`.
pub fn overview() -> String {
    let lines: String = BASES.iter().map(|base| format!("\n  {:<20}  {}", base.name, base.about)).collect();
    format!(
        "Base commands take MIOpenDriver's flags (see `oxidnn BASE --help`), and a suffix for the type: fp32, fp16, bfp16 or int8.{lines}"
    )
}
