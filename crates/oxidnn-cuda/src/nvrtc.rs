//! Finding an NVRTC that suits a GPU. It needs no GPU.

use std::ffi::c_int;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use oxidnn_core::{Result, unavailable};
use oxidnn_vendor::{Library, Rtc, search};

use crate::architecture::Capability;

/// The major versions that can compile our kernels, newest first.
const MAJORS: [c_int; 2] = [13, 12];

/// What an NVRTC must be able to do. By default, any of our major versions will do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// The architecture to compile for. Each release adds the newest, and a major one drops the oldest.
    pub hardware: Option<Capability>,
    /// A driver cannot load what a compiler of a later major version has made.
    pub driver_major: Option<c_int>,
}

impl Needs {
    fn oldest_version(self) -> (c_int, c_int) {
        // Stores into another block of a cluster came with 12.1.
        if self.hardware.is_some_and(|it| it.0 >= 90) { (12, 1) } else { (12, 0) }
    }

    /// pip's package of the newest NVRTC that meets them.
    fn package(self) -> &'static str {
        // CUDA 13 dropped the architectures before Turing.
        let needs_12 = self.driver_major == Some(12) || self.hardware.is_some_and(|it| it.0 < 75);
        if needs_12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" }
    }
}

/// A loaded compiler.
pub struct Nvrtc {
    pub(crate) rtc: Rtc,
    version: (c_int, c_int),
    /// The compute capabilities that it compiles for, as 10 x major + minor.
    architectures: Vec<c_int>,
    path: PathBuf,
}

impl Nvrtc {
    /// The first NVRTC, whichever GPUs it compiles for.
    pub fn any() -> Result<&'static Self> {
        Self::find(Needs::default())
    }

    /// The first NVRTC that meets the needs. The GPUs of one machine may need different ones.
    pub(crate) fn find(needs: Needs) -> Result<&'static Self> {
        static FOUND: Mutex<Vec<&'static Nvrtc>> = Mutex::new(Vec::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(nvrtc) = found.iter().find(|nvrtc| nvrtc.check(needs).is_ok()) {
            return Ok(nvrtc);
        }
        let nvrtc = &*Box::leak(Box::new(Self::search(needs)?));
        found.push(nvrtc);
        Ok(nvrtc)
    }

    fn search(needs: Needs) -> Result<Self> {
        let in_folder = |folder: PathBuf| MAJORS.map(|major| folder.join(library_name(major)));
        let chosen = search::path_in("OXIDNN_NVRTC");
        let paths = match &chosen {
            Some(folder) if folder.is_dir() => in_folder(folder.clone()).into(),
            Some(file) => vec![file.clone()],
            // The empty folder leaves the search to the loader.
            None => Vec::from_iter(std::iter::once(PathBuf::new()).chain(usual_folders()).flat_map(in_folder)),
        };

        let mut refusals = Vec::new();
        let mut first_failure = None;
        for path in paths {
            match Self::open(&path).map(|nvrtc| nvrtc.check(needs).map(|()| nvrtc)) {
                Ok(Ok(nvrtc)) => return Ok(nvrtc),
                Ok(Err(why)) if !refusals.contains(&why) => refusals.push(why),
                Ok(Err(_)) => {}
                Err(why) => first_failure = first_failure.or(Some(why)),
            }
        }

        let install = format!("run `pip install --upgrade {}`", needs.package());
        if let Some(chosen) = chosen {
            let why = refusals.into_iter().next().or(first_failure).unwrap_or_default();
            let advice = format_args!("{install}, and set the variable to that library or unset it");
            return Err(unavailable(
                "NVRTC",
                format_args!("OXIDNN_NVRTC is {}, but {why}; {advice}", chosen.display()),
            ));
        }
        refusals.push(format!("{install}, or install the CUDA toolkit, or set OXIDNN_NVRTC to the library's path"));
        Err(unavailable("NVRTC, which compiles the GPU kernels,", refusals.join("; ")))
    }

    fn open(path: &Path) -> Result<Self, String> {
        type GetIntegers = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut version = (0, 0);
        let mut count = 0;
        // SAFETY: NVRTC may be loaded at any time, these are the types in its header, and the list has the length that
        // NVRTC asked for.
        unsafe {
            let library = Library::open(path)?;
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                library.function("nvrtcVersion")?;
            get_version(&mut version.0, &mut version.1);
            library.function::<GetIntegers>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.function::<GetIntegers>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            let rtc = Rtc::bind(library, "NVRTC", "CUBIN")?;
            // NVRTC opens its built-ins by bare name, which fails outside the loader's path unless they are loaded already.
            let _ = Library::open(&path.with_file_name(builtins_name(version)));
            Ok(Self { rtc, version, architectures, path: path.into() })
        }
    }

    /// Says why it does not meet the needs, if it does not.
    fn check(&self, needs: Needs) -> Result<(), String> {
        let (major, minor) = needs.oldest_version();
        if self.version < (major, minor) {
            return Err(format!("{self} is older than {major}.{minor}"));
        }
        if let Some(driver) = needs.driver_major.filter(|&driver| driver < self.version.0) {
            return Err(format!("{self} is newer than the driver, which is for CUDA {driver}"));
        }
        match needs.hardware.filter(|it| !self.architectures.contains(&(it.0 as c_int))) {
            Some(hardware) => Err(format!("{self} cannot compile for {}", hardware.name())),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{} ({})", self.version.0, self.version.1, self.path.display())
    }
}

fn library_name(major: c_int) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn builtins_name((major, minor): (c_int, c_int)) -> String {
    match cfg!(windows) {
        true => format!("nvrtc-builtins64_{major}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{major}.{minor}"),
    }
}

/// Where the toolkit, conda and pip put the library.
fn usual_folders() -> Vec<PathBuf> {
    let mut folders = search::toolkit_folders(&["CUDA_HOME", "CUDA_PATH"], ["/usr/local/cuda".into()]);
    folders.extend(search::pip_folders(match cfg!(windows) {
        true => &["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"],
        false => &["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"],
    }));
    folders
}
