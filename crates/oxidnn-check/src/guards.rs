//! Finding writes outside a tensor's elements.

use oxidnn_core::Result;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::plan::{Guarded, POISON};
use oxidnn_core::tensor::{TensorDesc, Walk};

/// Says where the poison around `memory` has been disturbed, or in the gaps of the tensor that it holds.
pub fn stray_write(stream: &Stream, memory: &Guarded, tensor: Option<&TensorDesc>) -> Result<Option<String>> {
    let read = |range: std::ops::Range<usize>| {
        Device::ensure_host_room(range.len())?;
        let mut bytes = vec![0; range.len()];
        // SAFETY: a part of the buffer, which was filled when it was made.
        unsafe { stream.download(&mut bytes, memory.whole.address().plus(range.start)) }.map(|()| bytes)
    };
    let disturbed = |bytes: &[u8]| bytes.iter().position(|&byte| byte != POISON);

    if let Some(at) = disturbed(&read(0..memory.inside.start)?) {
        return Ok(Some(format!("{} bytes before its start", memory.inside.start - at)));
    }
    if let Some(at) = disturbed(&read(memory.inside.end..memory.whole.bytes())?) {
        return Ok(Some(format!("{at} bytes past its end")));
    }
    let Some(desc) = tensor.filter(|desc| desc.span_bytes() > desc.bytes()) else { return Ok(None) };
    let (mut bytes, size) = (read(memory.inside.clone())?, desc.dtype().size());
    Walk::new(desc).for_each(0..desc.len(), |offset| bytes[offset * size..][..size].fill(POISON));
    Ok(disturbed(&bytes).map(|at| format!("in a gap, at byte {at}")))
}
