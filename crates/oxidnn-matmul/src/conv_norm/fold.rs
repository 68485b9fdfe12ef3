//! Working out the multiplier and the offset.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::Floats;

use super::ConvNorm;

static SOURCE: SourceFile = source_file!("fold.cu");

#[repr(C)]
struct Params {
    from: [Address; 5],
    to: [Address; 2],
    features: usize,
    channels: usize,
    channel_stride: usize,
    epsilon: f32,
    inverse: u32,
}

pub fn kernel(ConvNorm { norm, .. }: &ConvNorm) -> Kernel {
    Kernel::new::<Params>(&SOURCE, "fold_norm", 128)
        .dtype("Bias", norm.bias)
        .dtype("Scale", norm.scale_type)
        .dtype("Statistic", norm.statistics_type)
        .starts_early()
}

/// Writes the multipliers and the offsets to `to`, with `kernel` on a GPU.
///
/// # Safety
/// The call must hold the operands that fold, and each of `to` must have room for an f32 for each feature.
pub unsafe fn fold(problem: &ConvNorm, kernel: Option<&Kernel>, call: &Call, to: [Address; 2]) -> Result<()> {
    let ConvNorm { folded, norm, .. } = problem;
    let epsilon = call.scalars.float_or("epsilon", 0.0) as f32;
    let axis = usize::from(folded.rank() > 1);
    let features = folded.len();
    let channels = folded.shape()[axis];
    let channel_stride = folded.strides()[axis];
    let from =
        problem.folding().map(|it| it.map(|(name, desc)| Floats { data: call.tensor(name), dtype: desc.dtype() }));
    if let Some(kernel) = kernel {
        let from = from.map(|it| it.map_or(Address::NULL, |it| it.data));
        let inverse = norm.inverse.into();
        let params = Params { from, to, features, channels, channel_stride, epsilon, inverse };
        // SAFETY: the caller's promise.
        return unsafe { kernel.launch_over(call.stream, features, &params) };
    }
    call.pool().for_each_range(features, 4096, |features| {
        for feature in features {
            let [bias, scale, shift, mean, spread] = std::array::from_fn(|operand| {
                let index = if operand == 0 { feature / channel_stride % channels } else { feature };
                let mut value = [0.0];
                // SAFETY: the bias has a value for each channel, and the others one for each feature.
                from[operand].inspect(|floats| unsafe { floats.read(index, 1, &mut value) });
                value[0]
            });
            let multiplier = scale * if norm.inverse { spread } else { 1.0 / (spread + epsilon).sqrt() };
            for (to, value) in to.into_iter().zip([multiplier, multiplier * (bias - mean) + shift]) {
                // SAFETY: this task's own feature.
                unsafe { to.cast::<f32>().add(feature).write(value) };
            }
        }
    });
    Ok(())
}
