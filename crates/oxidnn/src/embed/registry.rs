//! Ops by their names.

use oxidnn_core::invalid;

use crate::{Args, Operation, Result, TensorDesc};

/// The name of every op, and the names of its settings.
pub fn ops() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    oxidnn_registry::ops().map(|op| (op.name, op.setting_names()))
}

/// One pass of the op of this name.
///
/// `settings` is a JSON object. `tensors` describes the inputs, and any outputs that are not to be inferred. The scalars
/// of `defaults` become the defaults for runs. A name that is misspelt or missing is an error that lists the right ones.
///
/// ```
/// use oxidnn::{Args, DType, TensorDesc, embed};
///
/// assert!(embed::ops().any(|op| op == ("lrn", &["pass", "mode", "size"])));
/// let x = TensorDesc::new(DType::F32, &[1, 4, 2, 2])?;
/// let settings = r#"{"pass": "forward", "mode": "cross", "size": 3}"#;
/// let lrn = embed::operation("lrn", settings, &[("x", x)], &Args::new().scalar("alpha", 0.5))?;
/// assert_eq!(lrn.outputs(), [("y", x)]);
/// assert!(embed::operation("lrn", settings, &[("x", x)], &Args::new().scalar("alfa", 0.5)).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn operation(op: &str, settings: &str, tensors: &[(&str, TensorDesc)], defaults: &Args) -> Result<Operation> {
    let malformed = |why| invalid("the settings", format_args!("JSON ({why})"), settings);
    let settings = serde_json::from_str(settings).map_err(malformed)?;
    let tensors = tensors.iter().copied().collect();
    oxidnn_registry::find(op)?.build(&settings, &tensors, &defaults.scalars).map(Operation::from_case)
}
