//! Kernel source to a shared library, by the host's C++ compiler.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::{Result, backend_error, unavailable};

use crate::block::Module;
use crate::fiber::STACK_BYTES;

const BUILTINS: &str = include_str!("builtins.h");

/// The files have other names than those that kernels include, since those are a real back end's too.
pub static HEADERS: &[SourceFile] = &[
    SourceFile { name: "backend.cuh", text: include_str!("backend.h"), includes: &[] },
    SourceFile { name: "matrix.cuh", text: include_str!("matrix.h"), includes: &[] },
    SourceFile { name: "mma.cuh", text: include_str!("mma.h"), includes: &[] },
    SourceFile { name: "async_copy.cuh", text: include_str!("async_copy.h"), includes: &[] },
    SourceFile { name: "memory.cuh", text: include_str!("memory.h"), includes: &[] },
    SourceFile { name: "prefetch.cuh", text: include_str!("prefetch.h"), includes: &[] },
];

/// No system header and no run-time library but libc and libm: a kernel then takes a fraction of a second.
const FLAGS: &str = "-std=c++20 -Og -pipe -shared -fPIC -nostdinc -nostdlib -fvisibility=hidden -fno-exceptions \
    -fno-rtti -fno-threadsafe-statics -fno-strict-aliasing -fno-math-errno -fno-zero-initialized-in-bss -fwrapv \
    -fsanitize=alignment -Wno-narrowing -Wl,--no-undefined -include builtins.h kernel.cpp -o kernel.so -lm -lc -lgcc";

pub struct HostCompiler {
    program: OsString,
    flags: String,
    folder: PathBuf,
}

impl HostCompiler {
    /// Kernels see the macro `EMULATED_` + `architecture`.
    pub fn find(warp: usize, architecture: &str, root: &Path) -> Result<Self> {
        let program = std::env::var_os("CXX").unwrap_or_else(|| "c++".into());
        let version = Command::new(&program).arg("--version").output();
        let version = version.map_err(|why| unavailable(format_args!("the C++ compiler {program:?}"), why))?.stdout;
        let macros = format!("-DEMULATED_WARP={warp} -DEMULATED_{architecture}");
        let flags = format!("{macros} -Werror=frame-larger-than={} {FLAGS}", STACK_BYTES / 2);
        // The kernel cache knows only a kernel's own text, so the folder's name stands for all the rest.
        let digest = xxhash_rust::xxh3::xxh3_64(&[&version, flags.as_bytes(), BUILTINS.as_bytes()].concat());
        let folder = root.join(format!("emulator-{digest:016x}"));
        fs::create_dir_all(&folder).map_err(|why| backend_error(format_args!("creating {}", folder.display()), why))?;
        Ok(Self { program, flags, folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let compile = || {
            let scratch = tempfile::tempdir_in(&self.folder)?;
            let source = format!("{}EXPORT({}, {})\n", kernel.source(), kernel.entry(), kernel.shared_bytes());
            let files = kernel.files().into_iter().chain(HEADERS).map(|file| (file.name, file.text));
            for (name, text) in files.chain([("builtins.h", BUILTINS), ("kernel.cpp", &source)]) {
                let path = scratch.path().join(name);
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(path, text)?;
            }
            let output =
                Command::new(&self.program).args(self.flags.split_whitespace()).current_dir(&scratch).output()?;
            match output.status.success() {
                true => fs::read(scratch.path().join("kernel.so")),
                false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
            }
        };
        compile().map_err(|why| backend_error(format_args!("compiling {kernel}"), why))
    }

    /// Loads an image, for good.
    ///
    /// # Safety
    /// `image` must come from [`compile`](Self::compile).
    pub unsafe fn load(&self, image: &[u8]) -> Result<*mut Module> {
        let load = || -> Result<_, Box<dyn std::error::Error>> {
            let file = tempfile::NamedTempFile::new_in(&self.folder)?;
            fs::write(&file, image)?;
            // SAFETY: `compile` made this library: it has no initialisers, and `emulated` is its `Module`.
            unsafe { Ok(*Box::leak(Box::new(libloading::Library::new(file.path())?)).get::<*mut Module>("emulated")?) }
        };
        load().map_err(|why| backend_error("loading a kernel", why))
    }
}
