//! Finding NVRTC. It needs no GPU.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use oxidnn_core::{Result, unavailable};
use oxidnn_vendor::{Library, Rtc, search};

/// The major versions that can compile our kernels, newest first.
const MAJORS: [c_int; 2] = [13, 12];

/// A loaded compiler.
pub struct Nvrtc {
    pub(crate) rtc: Rtc,
    version: (c_int, c_int),
    path: PathBuf,
}

impl Nvrtc {
    /// The first NVRTC whose major version is at most `newest_major`.
    pub fn find(newest_major: Option<c_int>) -> Result<&'static Self> {
        static FOUND: Mutex<Option<&'static Nvrtc>> = Mutex::new(None);
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        let newest = newest_major.unwrap_or(c_int::MAX);
        match *found {
            Some(nvrtc) if nvrtc.version.0 <= newest => Ok(nvrtc),
            _ => Ok(*found.insert(Box::leak(Box::new(Self::search(newest)?)))),
        }
    }

    fn search(newest: c_int) -> Result<Self> {
        let in_folder = |folder: PathBuf| MAJORS.map(|major| folder.join(library_name(major)));
        if let Some(chosen) = search::path_in("OXIDNN_NVRTC") {
            let paths = if chosen.is_dir() { in_folder(chosen.clone()).to_vec() } else { vec![chosen.clone()] };
            let path = paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]);
            return Self::open(path, newest)
                .map_err(|why| unavailable("NVRTC", format_args!("OXIDNN_NVRTC is {}, but {why}", chosen.display())));
        }
        // The empty folder leaves the search to the loader.
        let paths = std::iter::once(PathBuf::new()).chain(usual_folders()).flat_map(in_folder);
        paths.into_iter().find_map(|path| Self::open(&path, newest).ok()).ok_or_else(|| {
            let package = if newest == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            let advice = "or install the CUDA toolkit, or set OXIDNN_NVRTC to the library's path";
            unavailable("NVRTC, which compiles the GPU kernels,", format_args!("run `pip install {package}`, {advice}"))
        })
    }

    fn open(path: &Path, newest: c_int) -> Result<Self, String> {
        let mut version = (0, 0);
        // SAFETY: NVRTC may be loaded at any time, and `nvrtcVersion` writes two integers.
        let rtc = unsafe {
            let library = Library::open(path)?;
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                library.function("nvrtcVersion")?;
            get_version(&mut version.0, &mut version.1);
            Rtc::bind(library, "NVRTC", "CUBIN")?
        };
        if !(12..=newest).contains(&version.0) {
            let (major, minor) = version;
            return Err(match major < 12 {
                true => format!("its version is {major}.{minor}, and 12 or later is needed"),
                false => format!("its version is {major}.{minor}, and this driver or GPU takes at most {newest}"),
            });
        }
        // NVRTC opens its built-ins by bare name, which fails outside the loader's path unless they are loaded already.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1));
        // SAFETY: the library holds only data.
        let _ = unsafe { Library::open(&builtins) };
        Ok(Self { rtc, version, path: path.into() })
    }
}

impl std::fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NVRTC {}.{} ({})", self.version.0, self.version.1, self.path.display())
    }
}

fn library_name(major: c_int) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// Where the toolkit, conda and pip put the library.
fn usual_folders() -> Vec<PathBuf> {
    let mut folders = search::toolkit_folders(&["CUDA_HOME", "CUDA_PATH"], ["/usr/local/cuda".into()]);
    folders.extend(search::pip_folders(&["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"]));
    folders
}
