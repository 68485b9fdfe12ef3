//! The types that a product may read and write.

use oxidnn_core::plan::{Access, Operand};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_core::{Result, invalid, require};

use super::{PostOp, PostOps};

/// The longest sum of int8 products that cannot overflow int32.
const LONGEST_INT8_SUM: usize = (1 << 17) - 1;

/// What a product of `input`s writes unless it is told otherwise.
pub fn default_output_type(input: DType, has_post_ops: bool) -> DType {
    match input {
        DType::I8 if has_post_ops => DType::F32,
        DType::I8 => DType::I32,
        _ if input.is_fp8() => DType::BF16,
        _ => input,
    }
}

/// The 8-bit inputs that a pass takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EightBit {
    /// int8 and fp8, as a forward pass does.
    Any,
    /// Only fp8, as a layer's data gradient does.
    Fp8,
    /// Neither.
    None,
}

/// Checks the names and the types of A, B and the output, for sums of this many terms.
pub fn check_types(
    [(a, input), (b, other), (out, output)]: [(&str, DType); 3],
    post_ops: &PostOps,
    terms: usize,
    takes: EightBit,
) -> Result<()> {
    let type_of = |name| format!("the type of {name}");
    if input.is_fp8() {
        require(other.is_fp8(), type_of(b), format_args!("e4m3 or e5m2, since {a} is {input}"), other)?;
    } else {
        require(other == input, type_of(b), format_args!("that of {a}, {input}"), other)?;
    }
    let (fits, expected) = match input {
        _ if input.is_common_float() => (output == input || output == DType::F32, "that of the inputs, or fp32"),
        DType::I8 if takes == EightBit::Any => {
            (output.is_common_float() || matches!(output, DType::I32 | DType::I8), "int32, int8, fp32, fp16 or bf16")
        }
        _ if input.is_fp8() && takes != EightBit::None => {
            (output.is_common_float() || output.is_fp8(), "fp32, fp16, bf16, e4m3 or e5m2")
        }
        _ => {
            let expected = match takes {
                EightBit::Any => "fp32, fp16, bf16, int8, e4m3 or e5m2",
                EightBit::Fp8 => "fp32, fp16, bf16, e4m3 or e5m2 in a data gradient",
                EightBit::None => "fp32, fp16 or bf16 in this pass",
            };
            return Err(invalid(type_of(a), expected, input));
        }
    };
    require(fits, type_of(out), expected, output)?;
    let after_post_ops = format_args!("the type of {out} after an epilogue");
    require(output != DType::I32 || post_ops.is_empty(), after_post_ops, "a float or int8", output)?;
    if let Some(op) = post_ops.ops().find(|op| op.is_reduction() || matches!(op, PostOp::Gate(_))) {
        let what = format_args!("the type of {out} with the post-op {op}");
        require(output.is_common_float(), what, "fp32, fp16 or bf16", output)?;
    }
    let short = format_args!("at most {LONGEST_INT8_SUM} terms long, or it could overflow int32");
    require(input != DType::I8 || terms <= LONGEST_INT8_SUM, "an int8 sum", short, terms)
}

pub(super) fn check_tensor(op: PostOp, name: &str, dtype: DType) -> Result<()> {
    let (fits, expected) = match op {
        PostOp::Amax => (dtype == DType::F32, "fp32"),
        PostOp::Residual => {
            (dtype.is_common_float() || dtype.is_fp8() || dtype == DType::I8, "fp32, fp16, bf16, int8, e4m3 or e5m2")
        }
        _ => (dtype.is_common_float(), "fp32, fp16 or bf16"),
    };
    require(fits, format_args!("the type of {name}"), expected, dtype)
}

/// A product's output as a problem lists it.
pub fn output_operand(name: &'static str, desc: &TensorDesc, post_ops: &PostOps) -> Operand {
    Operand::new(name, desc, if post_ops.may_blend(desc.dtype()) { Access::Blend } else { Access::Write })
}
