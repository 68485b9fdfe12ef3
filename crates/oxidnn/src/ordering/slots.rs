//! Tests that a host's scratch is never given to two pieces of work that may overlap.

use std::ffi::c_void;

use oxidnn_core::gpu::Handle;

use super::recorder::{Kind, Recorder, Work};
use super::{borrow, on_new_thread};
use crate::{Device, embed};

/// Blocks of scratch, each known by a number.
struct Scratch {
    gpu: Recorder,
    device: Device,
    scratch: embed::Scratch,
    /// The address of each block, in the order of their first use.
    blocks: Vec<usize>,
    _cache: tempfile::TempDir,
}

impl Scratch {
    fn new() -> Self {
        let (gpu, device, _cache) = Recorder::open().unwrap();
        Self { gpu, scratch: embed::Scratch::new(&device), device, blocks: Vec::new(), _cache }
    }

    /// Launches a kernel with scratch, and returns the block and the launch.
    fn launch(&mut self, handle: Handle) -> (usize, Work) {
        let launch = |memory: *mut c_void| self.gpu.queue(Kind::Launch, handle).map(|()| memory.addr());
        let address = self.scratch.with(&borrow(&self.device, handle), 16, launch).unwrap();
        if !self.blocks.contains(&address) {
            self.blocks.push(address);
        }
        (self.blocks.iter().position(|&known| known == address).unwrap(), self.gpu.last(Kind::Launch))
    }

    fn capture(&mut self, capture: u64, handle: Handle) -> usize {
        self.gpu.set_capture(Some(capture));
        let block = self.launch(handle).0;
        assert_eq!(self.launch(handle).0, block);
        self.gpu.set_capture(None);
        block
    }
}

const STREAM: Handle = Handle(1000);

#[test]
fn each_thread_has_a_block_for_its_own_stream() {
    let mut scratch = Scratch::new();
    let ours = scratch.launch(Handle::PER_THREAD_STREAM).0;
    assert_ne!(on_new_thread(|| scratch.launch(Handle::PER_THREAD_STREAM).0), ours);
    assert_eq!(scratch.launch(Handle::PER_THREAD_STREAM).0, ours);
}

#[test]
fn a_stream_waits_for_the_one_whose_handle_it_got() {
    let mut scratch = Scratch::new();
    let (_, old) = scratch.launch(STREAM);
    scratch.gpu.reuse(STREAM);
    assert!(scratch.launch(STREAM).1.follows(&old));
}

#[test]
fn many_streams_take_turns_and_leave_a_graphs_block_alone() {
    let mut scratch = Scratch::new();
    let of_graph = scratch.capture(1, STREAM);
    let launches: Vec<_> = (0..200).map(|index| scratch.launch(Handle(STREAM.0 + index))).collect();
    assert_eq!(scratch.blocks.len(), 1 + 64);
    for (index, (block, launch)) in launches.iter().enumerate() {
        assert_ne!(*block, of_graph);
        assert!(launches[..index].iter().all(|(other, earlier)| other != block || launch.follows(earlier)));
    }
}

#[test]
fn a_graph_has_a_block_to_itself_for_as_long_as_it_exists() {
    let mut scratch = Scratch::new();
    let blocks = [scratch.launch(STREAM).0, scratch.capture(1, STREAM), scratch.capture(2, STREAM)];
    assert_eq!(blocks, [0, 1, 2]);
    scratch.gpu.drop_graph(1);
    assert_eq!([scratch.capture(3, STREAM), scratch.capture(4, STREAM), scratch.launch(STREAM).0], [1, 3, 0]);
}
