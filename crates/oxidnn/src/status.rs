//! Faults in data that only the device can see.

use oxidnn_ops::status;

use crate::{Args, Device, Operation, Result, Tensor, View};

/// Waits for the runs that were given `status`, and fails if any met a fault, such as an index out of range.
///
/// Operations that read indices, labels or lengths take an output named `status`: one int32, which you set to zero. A run
/// only ever sets bits in it, so one tensor can watch many runs. A fault never causes an access outside the operands.
pub fn check_status<'a>(status: impl Into<View<'a>>) -> Result<()> {
    status.into().to_vec::<i32>()?.into_iter().try_for_each(status::check)
}

impl Operation {
    /// [`Self::evaluate`] for an operation with a status.
    pub(crate) fn evaluate_checked<const N: usize>(
        &self,
        device: &Device,
        args: Args,
        names: [&'static str; N],
    ) -> Result<[Tensor; N]> {
        let mut status = Tensor::zeros(device, &status::desc())?;
        let results = self.evaluate(device, args.output("status", &mut status), names)?;
        check_status(&status).map(|()| results)
    }
}
