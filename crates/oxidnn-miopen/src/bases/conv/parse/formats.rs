//! The vector layouts and the cast types of a convolution's tensors.

use oxidnn_matmul::conv_formats::{Cast, Format, VectorLayout};

use crate::Result;
use crate::bases::conv::print::FORMAT_FLAGS;
use crate::driver::Flags;

/// Those of x, w and y.
pub fn formats(flags: &Flags) -> Result<[Format; 3]> {
    let suffix = match (flags.within("tensor_vect", 0..=1)?, flags.integer("vector_length")) {
        (0, 1) => None,
        (1, length @ (4 | 8)) => Some(format!("c{length}")),
        _ => return Err(flags.refuse("vector_length", "4 or 8 with --tensor_vect 1, and else 1")),
    };
    let [x, w, y] = FORMAT_FLAGS.map(|(layout_flag, cast_flag)| {
        Ok::<_, crate::Failure>(Format {
            layout: layout(flags, layout_flag, suffix.as_deref())?,
            cast: cast(flags, cast_flag)?,
        })
    });
    Ok([x?, w?, y?])
}

fn layout(flags: &Flags, flag: &str, suffix: Option<&str>) -> Result<Option<VectorLayout>> {
    let name = match (flags.text(flag), suffix) {
        (name, None) if !name.ends_with(['4', '8']) => return Ok(None),
        ("", Some(suffix)) => format!("NCHW{suffix}"),
        (name, Some(suffix)) if !name.ends_with(suffix) => format!("{name}{suffix}"),
        (name, _) => name.to_owned(),
    };
    let expected = "NCHWc4, NCHWc8, CHWNc4 or CHWNc8, of which --tensor_vect 1 adds the last two letters";
    name.parse().map(Some).map_err(|_| flags.refuse(flag, expected))
}

fn cast(flags: &Flags, flag: &str) -> Result<Option<Cast>> {
    match flags.text(flag) {
        name if name == "-1" || name == flags.dtype.name() => Ok(None),
        name => name.parse().map(Some).map_err(|_| flags.refuse(flag, "fp32, fp16, bf16, fp8, bf8 or -1")),
    }
}
