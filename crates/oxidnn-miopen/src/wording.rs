//! MIOpenDriver's output lines as templates, which is all that most base commands need.
//!
//! | Blank | Becomes |
//! | --- | --- |
//! | `{D}`, `{dir}` | `Forward` or `Backward`; `fwd` or `bwd` |
//! | `{name}` | The op's name |
//! | `{ms}`, `{ms:g}` | The time, as `%f` or `%g` |
//! | `{iterations}` | One less than `-i`. A line with this blank or with `Avg` is printed only if that is not zero |
//! | `{read}`, `{written}`, `{GB/s}` | The traffic |
//! | `{error}`, `{error:g}`, `{limit:g}` | The RMS error, and the same figure for the elements' bounds |

pub const PLAIN: &[&str] = &["GPU Kernel Time {D} {name} Elapsed: {ms} ms"];
pub const PLAIN_GENERAL: &[&str] = &["GPU Kernel Time {D} {name} Elapsed: {ms:g} ms"];
pub const ON_CPU_AND_GPU: &str = "{D} {name} Verifies on CPU and GPU";
pub const WITH_ERROR: &str = "{D} {name} Verifies on CPU and GPU (err={error})";
pub const OK_ON_REFERENCE: &str = "{D} {name} Verifies OK on CPU reference ({error:g} < {limit:g})";

/// What a base command prints.
#[derive(Clone, Copy)]
pub struct Wording {
    pub name: &'static str,
    pub timing: &'static [&'static str],
    /// It may be several lines.
    pub success: &'static str,
}

impl Wording {
    /// What most of MIOpen's newer base commands print.
    pub const fn usual(name: &'static str) -> Self {
        Self { name, timing: PLAIN_GENERAL, success: OK_ON_REFERENCE }
    }
}
