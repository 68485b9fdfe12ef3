//! Lets the stand-in for AMD's libraries (`runtime.cpp`) compile and run kernels on the emulator. `.ci/hip` builds both.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::Mutex;

use oxidnn_core::device::Stream;
use oxidnn_core::gpu::{Kernel, SourceFile, load_kernels};
use oxidnn_core::{Result, invalid};

/// A kernel that is loaded on an emulator.
pub struct Function {
    kernel: Kernel,
    stream: Stream,
}

/// The one queue of the emulator for an instruction set.
fn emulator(gfx: &'static str) -> Result<Stream> {
    static OPEN: Mutex<BTreeMap<&str, Stream>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap();
    if !open.contains_key(gfx) {
        let target = oxidnn_hip::target(gfx).ok_or_else(|| invalid("the stand-in's GPU", "a named target", gfx))?;
        let folder = std::env::var("STAND_IN_FOLDER").expect("STAND_IN_FOLDER names a folder for compiled kernels");
        open.insert(gfx, Stream::new(&oxidnn_emulator::open_as(&target, Path::new(&folder))?)?);
    }
    Ok(open[gfx].clone())
}

/// Compiles a program, given as its instruction set, its source, and each header's name and text. Returns null on failure.
///
/// # Safety
/// `entry` and the `count` strings of `program` must stay valid for good.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emulator_load(
    program: *const *const c_char,
    count: usize,
    entry: *const c_char,
    threads: usize,
    shared_bytes: usize,
) -> Option<Box<Function>> {
    // SAFETY: the caller's promise.
    let text = |string: &*const c_char| unsafe { CStr::from_ptr(*string) }.to_str().unwrap();
    // SAFETY: likewise.
    let strings = Vec::from_iter(unsafe { std::slice::from_raw_parts(program, count) }.iter().map(text));
    let [gfx, source, ref headers @ ..] = strings[..] else { return None };

    let leak = |name, text, includes| &*Box::leak(Box::new(SourceFile { name, text, includes }));
    // The emulator's own headers take the place of the back end's.
    let includes = Vec::from_iter(headers.chunks(2).map(|file| leak(file[0], file[1], &[]))).leak();
    let file = leak("program.cu", format!("#undef PARAMS_BYTES\n{source}").leak(), includes);
    let digest = xxhash_rust::xxh3::xxh3_64(source.as_bytes());
    let kernel = Kernel::new::<()>(file, text(&entry), threads).number("SOURCE_DIGEST", digest as usize >> 1);
    let kernel = kernel.shared_memory(shared_bytes);
    let loaded = emulator(gfx).and_then(|stream| load_kernels(stream.device(), [&kernel]).map(|()| stream));
    let stream = loaded.inspect_err(|why| eprintln!("stand-in: {why}")).ok()?;
    Some(Box::new(Function { kernel, stream }))
}

/// Runs a grid, and says whether that went without a fault.
///
/// # Safety
/// `params` must point to the kernel's parameters, and those must be valid for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emulator_launch(function: &Function, blocks: usize, params: *const ()) -> bool {
    // SAFETY: the caller's promise. The emulator takes only the address of the parameters from here.
    let launched = unsafe { function.kernel.launch(&function.stream, blocks, &*params) };
    launched.inspect_err(|why| eprintln!("stand-in: {why}")).is_ok()
}
