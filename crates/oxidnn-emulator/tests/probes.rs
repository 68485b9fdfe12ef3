//! The emulator runs right kernels rightly, and shows up wrong ones.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use oxidnn_core::device::{Address, Stream};
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::{Error, Result, source_file};

static PROBES: SourceFile = source_file!("probes.cu");

const THREADS: usize = 128;

#[repr(align(16))]
struct Output([u32; THREADS]);

fn run(warp: usize, entry: &'static str, barrier: bool) -> Result<[u32; THREADS]> {
    let stream = Stream::new(&oxidnn_emulator::open(warp, env!("CARGO_TARGET_TMPDIR").as_ref())?)?;
    let kernel = Kernel::new::<Address>(&PROBES, entry, THREADS);
    let mut out = Output([0; THREADS]);
    // SAFETY: each probe writes at most a value a thread; the emulator's memory is the host's, and it runs at once.
    unsafe { kernel.flag("BARRIER", barrier).launch(&stream, 1, &Address::from(out.0.as_mut_ptr()))? };
    Ok(out.0)
}

#[test]
fn shuffles_barriers_and_faults() {
    let narrow = match run(32, "warp_sums", true) {
        Err(why @ Error::Unavailable { .. }) => return oxidnn_check::skip("probing the emulator", &why),
        sums => sums.unwrap(),
    };
    assert_eq!([narrow[0], narrow[127]], [(0..32).sum(), (96..128).sum::<u32>()]);
    assert_eq!(run(64, "warp_sums", true).unwrap()[0], (0..64).sum::<u32>());
    let groups = run(64, "groups", true).unwrap();
    assert_eq!([groups[0], groups[60], groups[64]], [1007, 1063, 71]);
    assert!(run(32, "mirror", true).unwrap().into_iter().eq((0..128).rev()));
    assert_eq!(run(32, "mirror", false).unwrap()[0], u32::MAX, "a missing barrier reads poison");
    assert!(run(32, "misaligned", true).unwrap_err().to_string().contains("a misaligned access"));
    assert!(run(32, "divergent", true).unwrap_err().to_string().contains("some at a barrier"));
}
