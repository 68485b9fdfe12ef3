//! The public API under many threads and many shapes, on the CPU and on a GPU if there is one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::thread;

use oxidnn::{Activation, Args, Conv, ConvOptions, DType, Device, DeviceOptions, Error, Plan, PlanOptions, Stream};
use oxidnn::{Tensor, TensorDesc};

thread_local! {
    /// The bytes that this thread has allocated and not freed.
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes each call on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn devices(threads: usize) -> impl Iterator<Item = Device> {
    let open = |name| Device::open(name, &DeviceOptions::new().threads(threads));
    [open("cpu").unwrap()]
        .into_iter()
        .chain(open("cuda").inspect_err(|why| oxidnn_check::skip_without_gpu("stress on a GPU", why)))
}

fn filled(device: &Device, shape: &[usize], value: f32) -> Tensor {
    Tensor::from_slice(device, shape, &vec![value; shape.iter().product()]).unwrap()
}

fn all_are(tensor: &Tensor, value: f32) -> bool {
    tensor.to_vec::<f32>().unwrap().iter().all(|&element| element == value)
}

#[test]
fn sixteen_threads_share_a_device_a_plan_and_its_weights() {
    for device in devices(3) {
        let w = filled(&device, &[16, 8, 2, 2], 0.5);
        let options = ConvOptions::new();
        let start = Barrier::new(16);
        let conv = Conv::new(&TensorDesc::new(DType::F32, &[2, 8, 20, 20]).unwrap(), w.desc(), &options).unwrap();
        let plan = Plan::new(&device, &conv.forward().unwrap(), &PlanOptions::new()).unwrap();
        let work = |thread: usize| {
            let stream = Stream::new(&device).unwrap();
            let mut y = Tensor::zeros(&device, conv.output_desc()).unwrap();
            start.wait();
            for round in 1..=20 {
                let value = (20 * thread + round) as f32;
                // The input is dropped while a GPU may still be reading it.
                let x = filled(&device, &[2, 8, 20, 20], value);
                plan.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y).stream(&stream)).unwrap();
                drop(x);
                // All threads meet each new shape at about the same time.
                let other = oxidnn::conv(&filled(&device, &[1, 8, 3, 1 + round], -value), &w, &options).unwrap();
                assert!(all_are(&y, 16.0 * value) && all_are(&other, -16.0 * value));
            }
        };
        thread::scope(|scope| (0..16).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    }
}

#[test]
fn a_hundred_thousand_shapes_take_bounded_memory() {
    // With one thread, all that the library allocates is counted here.
    for device in devices(1) {
        let memory = filled(&device, &[100_000], 1.0);
        let w = filled(&device, &[2, 2, 1, 1], 1.0);
        let peak = |shapes: std::ops::Range<usize>| {
            let run = |index: usize| {
                // The batch's stride makes many problems of few lengths, so all stay small.
                let shape = [1 + index % 4, 2, 1 + index / 4 % 4, 1 + index / 16 % 4];
                let gap = index / 64;
                let desc = TensorDesc::strided(DType::F32, &shape, &[32 + gap, 16, 4, 1]).unwrap();
                let x = memory.view(&desc, 0).unwrap();
                let (y, value) = match index / 64 % 8 {
                    0 => (oxidnn::conv(x, &w, &ConvOptions::new()), 2.0),
                    1 => (oxidnn::softmax(x, 1), 0.5),
                    _ => (oxidnn::activate(x, Activation::Relu), 1.0),
                };
                assert!(all_are(&y.unwrap(), value), "{desc}");
                HELD.get()
            };
            shapes.map(run).max().unwrap()
        };
        let before = HELD.get();
        let early = peak(0..10_000);
        let late = peak(10_000..100_000);
        assert!(late - early < (early - before) / 4 && late - before < 64 << 20, "{before}, {early}, {late} bytes");
    }
}

#[test]
fn a_device_carries_on_after_it_runs_out_of_memory() {
    for device in devices(2) {
        let x = filled(&device, &[1], -1.0);
        let endless = TensorDesc::strided(DType::F32, &[1 << 44], &[0]).unwrap();
        let failure = oxidnn::activate(x.view(&endless, 0).unwrap(), Activation::Relu).unwrap_err();
        assert!(matches!(failure, Error::OutOfMemory { .. }), "{failure}");
        assert!(all_are(&oxidnn::activate(&x, Activation::Relu).unwrap(), 0.0));
    }
}
