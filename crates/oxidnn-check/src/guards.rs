//! Finding writes outside a tensor's elements.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::device::Stream;
use oxidnn_core::plan::{Guarded, POISON};
use oxidnn_core::tensor::{TensorDesc, Walk};

/// The bytes that the host looks at in one go.
const PIECE: usize = 1 << 22;

/// Says where the poison around `memory` has been disturbed, or in the gaps of the tensor that it holds.
pub fn stray_write(stream: &Stream, memory: &Guarded, tensor: Option<&TensorDesc>) -> Result<Option<String>> {
    if let Some(at) = first_disturbed(stream, memory, 0..memory.inside.start, |_, _| ())? {
        return Ok(Some(format!("{} bytes before its start", memory.inside.start - at)));
    }
    if let Some(at) = first_disturbed(stream, memory, memory.inside.end..memory.whole.bytes(), |_, _| ())? {
        return Ok(Some(format!("{at} bytes past its end")));
    }
    let Some(desc) = tensor.filter(|desc| desc.span_bytes() > desc.bytes()) else { return Ok(None) };
    let walk = Walk::new(desc);
    let size = desc.dtype().size();
    // An output does not overlap itself, so its offsets only grow.
    let mut runs = walk.runs(0..desc.len());
    let mut next = 0;
    let mut left = 0;
    let cover_elements = |start: usize, piece: &mut [u8]| loop {
        if left == 0 {
            let Some(run) = runs.next() else { return };
            (next, left) = run;
        }
        let Some(element) = piece.get_mut(next * size - start..(next + 1) * size - start) else { return };
        element.fill(POISON);
        next += walk.run_stride();
        left -= 1;
    };
    let found = first_disturbed(stream, memory, memory.inside.clone(), cover_elements)?;
    Ok(found.map(|at| format!("in a gap, at byte {at}")))
}

/// The first byte that is not poison, once `cover` has seen each piece and its start. Both count from that of `bytes`.
fn first_disturbed(
    stream: &Stream,
    memory: &Guarded,
    bytes: Range<usize>,
    mut cover: impl FnMut(usize, &mut [u8]),
) -> Result<Option<usize>> {
    let mut room = vec![0; bytes.len().min(PIECE)];
    for start in (0..bytes.len()).step_by(PIECE) {
        let piece = &mut room[..PIECE.min(bytes.len() - start)];
        // SAFETY: a part of the buffer, which was filled when it was made.
        unsafe { stream.download(piece, memory.whole.address().plus(bytes.start + start))? };
        cover(start, piece);
        // Unlike a search, this vectorises.
        if piece.iter().fold(0, |changed, byte| changed | (byte ^ POISON)) != 0 {
            return Ok(piece.iter().position(|&byte| byte != POISON).map(|at| start + at));
        }
    }
    Ok(None)
}

#[test]
fn a_write_in_a_gap_is_found_in_any_piece() -> Result<()> {
    use oxidnn_core::device::{Device, DeviceName};

    let stream = Stream::new(&Device::open(DeviceName::Cpu, &Default::default())?)?;
    // The second row's elements lie on both sides of a piece's end.
    let desc = TensorDesc::strided(oxidnn_core::tensor::DType::F32, &[3, 4], &[PIECE / 4 - 3, 2])?;
    let memory = Guarded::new(&stream, desc.span_bytes(), 16)?;
    // SAFETY: every write is inside the span.
    let write = |at, bytes: &[u8]| unsafe { stream.upload(memory.address().plus(at), bytes) }.unwrap();
    Walk::new(&desc).for_each(0..desc.len(), |offset| write(4 * offset, &[0; 4]));
    assert_eq!(stray_write(&stream, &memory, Some(&desc))?, None);
    for at in [2 * PIECE - 17, PIECE, PIECE - 5, 4] {
        write(at, &[0]);
        assert_eq!(stray_write(&stream, &memory, Some(&desc))?, Some(format!("in a gap, at byte {at}")));
    }
    Ok(())
}
