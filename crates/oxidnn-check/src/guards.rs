//! Finding writes outside a tensor's elements.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::device::Stream;
use oxidnn_core::plan::{Guarded, POISON};
use oxidnn_core::tensor::{TensorDesc, Walk};

/// The bytes that are downloaded and scanned at a time.
const CHUNK: usize = 1 << 22;

/// Says where the poison around `memory` has been overwritten, or in the gaps of the tensor that it holds.
pub fn stray_write(stream: &Stream, memory: &Guarded, tensor: Option<&TensorDesc>) -> Result<Option<String>> {
    if let Some(at) = first_overwritten(stream, memory, 0..memory.inside.start, |_, _| ())? {
        return Ok(Some(format!("{} bytes before its start", memory.inside.start - at)));
    }
    if let Some(at) = first_overwritten(stream, memory, memory.inside.end..memory.whole.bytes(), |_, _| ())? {
        return Ok(Some(format!("{at} bytes past its end")));
    }
    let Some(desc) = tensor.filter(|desc| desc.span_bytes() > desc.bytes()) else { return Ok(None) };
    let walk = Walk::new(desc);
    let size = desc.dtype().size();
    // An output does not overlap itself, so its offsets only grow.
    let mut runs = walk.runs(0..desc.len());
    let mut next_offset = 0;
    let mut left_in_run = 0;
    // Poisons the tensor's elements in the host's copy, so that only the gaps can differ.
    let mask_elements = |start: usize, chunk: &mut [u8]| loop {
        if left_in_run == 0 {
            let Some(run) = runs.next() else { return };
            (next_offset, left_in_run) = run;
        }
        let Some(element) = chunk.get_mut(next_offset * size - start..(next_offset + 1) * size - start) else { return };
        element.fill(POISON);
        next_offset += walk.run_stride();
        left_in_run -= 1;
    };
    let found = first_overwritten(stream, memory, memory.inside.clone(), mask_elements)?;
    Ok(found.map(|at| format!("in a gap, at byte {at}")))
}

/// Finds the first of `bytes` that is not poison. `mask` first gets each chunk and its offset, and may change it.
/// All offsets count from the start of `bytes`.
fn first_overwritten(
    stream: &Stream,
    memory: &Guarded,
    bytes: Range<usize>,
    mut mask: impl FnMut(usize, &mut [u8]),
) -> Result<Option<usize>> {
    let mut buffer = vec![0; bytes.len().min(CHUNK)];
    for start in (0..bytes.len()).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(bytes.len() - start)];
        // SAFETY: the range is inside the guarded allocation, which was filled when it was made.
        unsafe { stream.download(chunk, memory.whole.address().plus(bytes.start + start))? };
        mask(start, chunk);
        // Unlike a search, this vectorises.
        if chunk.iter().fold(0, |changed, byte| changed | (byte ^ POISON)) != 0 {
            return Ok(chunk.iter().position(|&byte| byte != POISON).map(|at| start + at));
        }
    }
    Ok(None)
}

#[test]
fn a_write_in_a_gap_is_found_in_any_chunk() -> Result<()> {
    use oxidnn_core::device::Device;

    let stream = Stream::new(&Device::cpu(&Default::default())?)?;
    // The second row's elements lie on both sides of a chunk's end.
    let desc = TensorDesc::strided(oxidnn_core::tensor::DType::F32, &[3, 4], &[CHUNK / 4 - 3, 2])?;
    let memory = Guarded::new(&stream, desc.span_bytes(), 16)?;
    // SAFETY: every write is inside the span.
    let write = |at, bytes: &[u8]| unsafe { stream.upload(memory.address().plus(at), bytes) }.unwrap();
    Walk::new(&desc).for_each(0..desc.len(), |offset| write(4 * offset, &[0; 4]));
    assert_eq!(stray_write(&stream, &memory, Some(&desc))?, None);
    for at in [2 * CHUNK - 17, CHUNK, CHUNK - 5, 4] {
        write(at, &[0]);
        assert_eq!(stray_write(&stream, &memory, Some(&desc))?, Some(format!("in a gap, at byte {at}")));
    }
    Ok(())
}
