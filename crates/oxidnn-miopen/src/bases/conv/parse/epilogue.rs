//! The flags that describe the forward pass's epilogue, and the type that the passes write.

use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_matmul::conv::Epilogue;
use oxidnn_ops::engines::activation::{Mode, PARAMETERS};

use crate::Result;
use crate::driver::Flags;

/// A tensor of the epilogue, in the form that its flag's help gives.
fn epilogue_tensor(flags: &Flags, flag: &str, text: &str, y: &TensorDesc) -> Result<Option<TensorDesc>> {
    let mut parts = text.split(',');
    let mut desc = match parts.next().unwrap_or("") {
        "" => return Ok(None),
        "channel" => TensorDesc::new(y.dtype(), &y.shape()[1..2])?,
        "position" => TensorDesc::packed(y.dtype(), &[&[1], &y.shape()[1..]].concat(), y.layout())?,
        "full" => y.aligned_to(0),
        lengths => TensorDesc::strided(
            y.dtype(),
            &flags.lengths(flag, lengths)?,
            &flags.lengths(flag, parts.next().unwrap_or(""))?,
        )?,
    };
    let mut alignment = 0;
    for part in parts {
        match part.strip_prefix("align").map(str::parse) {
            Some(bytes) => alignment = bytes.map_err(|_| flags.refuse(flag, "followed by a number after align"))?,
            None => desc = desc.with_dtype(part.parse()?)?,
        }
    }
    Ok(Some(desc.aligned_to(alignment)))
}

pub fn epilogue(flags: &Flags, y: &TensorDesc) -> Result<Epilogue> {
    let tensor =
        |flag, otherwise| epilogue_tensor(flags, flag, if flags.given(flag) { flags.text(flag) } else { otherwise }, y);
    let activation = flags.named("activation")?.unwrap_or(Mode::Identity);
    if let Some(spare) = PARAMETERS[activation.defaults().len()..].iter().find(|name| flags.given(name)) {
        flags.notice(format!("--{spare} has no effect on the activation {activation}"));
    }
    let bias = tensor("epilogue_bias", if flags.is_on("bias") { "channel" } else { "" })?;
    Ok(Epilogue { scale: tensor("epilogue_scale", "")?, bias, residual: tensor("epilogue_residual", "")?, activation })
}

/// The type that the passes write.
pub fn written_type(flags: &Flags) -> Result<DType> {
    let shaping = ["alpha", "beta", "epilogue_scale", "epilogue_bias", "epilogue_residual", "activation"];
    let shaped = flags.is_on("bias") || shaping.iter().any(|flag| flags.given(flag));
    match flags.named("out_type")? {
        Some(DType::I32) if shaped => {
            Err(flags.refuse("out_type", "fp32 where there is a bias, alpha, beta or an epilogue"))
        }
        Some(dtype) => Ok(dtype),
        None if flags.dtype == DType::I8 => Ok(if shaped { DType::F32 } else { DType::I32 }),
        None => Ok(flags.dtype),
    }
}
