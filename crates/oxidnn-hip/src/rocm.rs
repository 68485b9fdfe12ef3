//! ROCm's releases, and where they put their libraries.

use std::fmt;
use std::path::{Path, PathBuf};

use oxidnn_vendor::search;

/// A major and a minor version of HIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    /// The first that has every call that we make.
    pub const OLDEST: Self = Self(6, 0);
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// One of ROCm's libraries.
pub struct Component {
    /// The environment variable that names its file or its folder.
    pub variable: &'static str,
    /// Its file names, newest first.
    names: &'static [&'static str],
    /// What all its file names start with, including those of releases to come.
    prefix: &'static str,
}

pub const RUNTIME: Component = Component {
    variable: "OXIDNN_HIP",
    names: match cfg!(windows) {
        true => &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"],
        false => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
    },
    prefix: if cfg!(windows) { "amdhip64" } else { "libamdhip64.so" },
};

pub const COMPILER: Component = Component {
    variable: "OXIDNN_HIPRTC",
    names: match cfg!(windows) {
        true => &["hiprtc0702.dll", "hiprtc0701.dll", "hiprtc0700.dll", "hiprtc0604.dll", "hiprtc0602.dll"],
        false => &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"],
    },
    prefix: if cfg!(windows) { "hiprtc0" } else { "libhiprtc.so" },
};

impl Component {
    /// The copy that this process has loaded, if any.
    pub fn loaded(&self) -> Option<PathBuf> {
        search::loaded(self.names)
    }

    /// Opens the copy that the environment names, or else the one that the process has loaded. If there is neither, it takes
    /// the first that opens: beside the loaded runtime, on the loader's path, or in a usual folder.
    pub fn open<T>(&self, open: impl Fn(&Path) -> Result<T, String>) -> Result<T, String> {
        if let Some(chosen) = search::path_in(self.variable) {
            let path = self.files_in(&chosen).into_iter().next().unwrap_or(chosen.clone());
            return open(&path).map_err(|why| format!("{} is {}, but {why}", self.variable, chosen.display()));
        }
        // A second runtime would know nothing of the host program's memory and streams.
        if let Some(path) = self.loaded() {
            return open(&path).map_err(|why| format!("this process has loaded {}, but {why}", path.display()));
        }
        let beside_runtime = RUNTIME.loaded().and_then(|runtime| Some(self.files_in(runtime.parent()?)));
        let on_path = self.names.iter().map(PathBuf::from);
        let installed = usual_folders().into_iter().flat_map(|folder| self.files_in(&folder));
        let mut failure = format!("no {} was found", self.names.join(" or "));
        for path in beside_runtime.into_iter().flatten().chain(on_path).chain(installed) {
            match open(&path) {
                Ok(library) => return Ok(library),
                Err(why) if path.is_absolute() => failure = format!("{} cannot be used: {why}", path.display()),
                Err(_) => {}
            }
        }
        Err(format!("{failure}; install ROCm 6 or later, or set {} to the library's path", self.variable))
    }

    fn files_in(&self, folder: &Path) -> Vec<PathBuf> {
        search::entries(folder, self.prefix)
    }
}

/// Where ROCm's packages, the Windows SDK, conda and AMD's wheels put the libraries.
fn usual_folders() -> Vec<PathBuf> {
    let default = PathBuf::from("/opt/rocm");
    let versions = [search::entries(&default, "core-"), search::entries(Path::new("/opt"), "rocm-")].concat();
    let mut folders = search::toolkit_folders(&["ROCM_PATH", "HIP_PATH"], [default].into_iter().chain(versions));
    folders.extend(search::pip_folders(&["_rocm_sdk_core/lib", "_rocm_sdk_core/bin"]));
    folders
}
