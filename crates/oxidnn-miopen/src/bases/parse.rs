//! Finding a line's base command, and parsing the line by it.

use std::sync::LazyLock;

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;

use super::indexing::{self, cat, getitem};
use super::losses::{ctc, multi_margin, soft_margin};
use super::norms::{bnorm, lrn, norm, softmax};
use super::pointwise::{adam, dropout, tables, tensorop};
use super::reductions::{kthvalue, reduce};
use super::{attention, conv, fusion, gemm, linear, pool, rnn};
use crate::driver::{Base, Job, Switches, is_mixed, releases};
use crate::table::Table;
use crate::{Failure, Result};

/// Every base command.
pub static BASES: LazyLock<Vec<Base>> =
    LazyLock::new(|| CODED.iter().copied().chain(TABLES.iter().copied().flatten().map(Base::from_table)).collect());

const TABLES: &[&[Table]] = &[tables::TABLES, &[lrn::TABLE], indexing::tables::TABLES];

const CODED: &[Base] = &[
    conv::parse::BASE,
    fusion::parse::CBA_INFER,
    fusion::parse::CA_INFER,
    bnorm::parse::BASE,
    pool::parse::BASE,
    gemm::parse::BASE,
    linear::parse::BASE,
    softmax::parse::BASE,
    norm::parse::LAYER,
    norm::parse::ADD_LAYER,
    norm::parse::T5_LAYER,
    norm::parse::GROUP,
    tensorop::parse::BASE,
    dropout::parse::BASE,
    cat::parse::BASE,
    adam::parse::ADAM,
    adam::parse::ADAMW,
    adam::parse::TRANSFORMERS,
    adam::parse::AMP_ADAM,
    adam::parse::AMP_ADAMW,
    adam::parse::AMP_TRANSFORMERS,
    reduce::parse::REDUCE,
    reduce::parse::CALCULATION,
    reduce::parse::EXTREME,
    reduce::parse::SUM,
    reduce::parse::ARGMAX,
    kthvalue::parse::BASE,
    rnn::parse::RNN,
    rnn::parse::RNN_SEQ,
    soft_margin::parse::BASE,
    multi_margin::parse::BASE,
    ctc::parse::BASE,
    getitem::parse::BASE,
    attention::parse::BASE,
];

/// `None` for the types that MIOpen can name and we cannot compute in.
const SUFFIXES: [(&str, Option<DType>); 14] = [
    ("", Some(DType::F32)),
    ("fp32", Some(DType::F32)),
    ("fp16", Some(DType::F16)),
    ("bfp16", Some(DType::BF16)),
    ("int8", Some(DType::I8)),
    ("fp64", Some(DType::F64)),
    // MIOpen's own `fp8` and `bfp8` are the FNUZ formats, whose bits mean other numbers.
    ("e4m3", Some(DType::F8E4M3)),
    ("e5m2", Some(DType::F8E5M2)),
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
    BASES.iter().find_map(|base| Some((base, suffix_of(base.name)?)))
}

/// Whether a word is a base with a suffix.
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
    match dtype.filter(|_| base.name == bnorm::parse::BASE.name || !is_mixed(word)) {
        Some(dtype) => Ok((base, dtype)),
        None => Err(Failure::Usage(format!("{word}: the type {suffix} is not supported"))),
    }
}

/// The job for a base and its flags.
pub fn parse(words: &[String], switches: Switches) -> Result<Job> {
    let (base, dtype) = find(words.first().map_or("", String::as_str))?;
    let mut notices = Vec::new();
    let mut job = base.job(&releases::rename_flags(base.name, words, &mut notices), dtype, switches)?;
    job.notices.extend(notices);
    Ok(job)
}

/// For `--help`.
pub fn overview() -> String {
    let lines: String = BASES.iter().map(|base| format!("\n  {:<20}  {}", base.name, base.about)).collect();
    format!(
        "Base commands take MIOpenDriver's flags (see `oxidnn BASE --help`), and a suffix for the type: fp32, fp16, bfp16, int8, e4m3 or e5m2.{lines}"
    )
}

/// Each pass of the op's lines that have no elements in some tensor.
pub fn empty_cases(op: &str) -> Result<Vec<Case>> {
    edge_cases(op, |[empty, _]| empty)
}

/// Each pass of the op's lines that have a tensor of more than 2^31 elements.
pub fn huge_cases(op: &str) -> Result<Vec<Case>> {
    edge_cases(op, |[_, huge]| huge)
}

fn edge_cases(op: &str, choose: fn([&'static [&'static str]; 2]) -> &'static [&'static str]) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for line in BASES.iter().filter_map(|base| base.edge_cases(op)).flat_map(choose) {
        let words = Vec::from_iter(line.split(' ').map(str::to_owned));
        cases.extend(parse(&words, Switches::default())?.steps.into_iter().map(|step| step.case));
    }
    Ok(cases)
}
