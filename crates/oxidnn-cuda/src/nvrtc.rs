//! Finding NVRTC, and compiling with it. It needs no GPU.

use std::env;
use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use oxidnn_core::gpu::{Handle, Kernel, SourceFile};
use oxidnn_core::{Result, backend_error, unavailable};

use crate::sys::NvrtcApi;

/// The major versions that can compile our kernels, newest first.
const MAJORS: [c_int; 2] = [13, 12];

/// A loaded compiler.
pub struct Nvrtc {
    api: NvrtcApi,
    version: (c_int, c_int),
    path: PathBuf,
}

/// What the compiler made of a kernel.
pub struct Compiled {
    /// The cubin.
    pub image: Vec<u8>,
    /// Warnings, and the assembler's report on registers and spills.
    pub log: String,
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
        if let Some(chosen) = env::var_os("OXIDNN_NVRTC").filter(|path| !path.is_empty()).map(PathBuf::from) {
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
        let api = NvrtcApi::open(path.as_os_str())?;
        let mut version = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { (api.nvrtcVersion)(&mut version.0, &mut version.1) };
        if !(12..=newest).contains(&version.0) {
            let (major, minor) = version;
            return Err(match major < 12 {
                true => format!("its version is {major}.{minor}, and 12 or later is needed"),
                false => format!("its version is {major}.{minor}, and this driver or GPU takes at most {newest}"),
            });
        }
        // NVRTC opens its built-ins by bare name, which fails outside the loader's path unless they are loaded already.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1));
        // SAFETY: the library holds only data, and is never unloaded.
        std::mem::forget(unsafe { libloading::Library::new(builtins.as_os_str()) });
        Ok(Self { api, version, path: path.into() })
    }

    /// Compiles `kernel`, which may include `headers` besides its own files.
    pub(crate) fn compile(
        &self,
        kernel: &Kernel,
        headers: &'static [SourceFile],
        options: &[&str],
    ) -> Result<Compiled> {
        let failure = |message: &dyn std::fmt::Display| backend_error(format_args!("compiling {kernel}"), message);
        let c_strings = |texts: &mut dyn Iterator<Item = &str>| {
            texts.map(CString::new).collect::<Result<Vec<_>, _>>().map_err(|error| failure(&error))
        };
        let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();

        let mut files = kernel.files();
        files.extend(headers);
        let names = c_strings(&mut files.iter().map(|file| file.name))?;
        let texts = c_strings(&mut files.iter().map(|file| file.text))?;
        let source = CString::new(kernel.source()).map_err(|error| failure(&error))?;
        let options = c_strings(&mut options.iter().copied())?;

        let api = &self.api;
        let mut program = Handle::NULL;
        // SAFETY: every string outlives the program, every count is its array's length, and each buffer has the size
        // that NVRTC asked for. A null program, after a failed creation, is refused by each call.
        let (status, log, image) = unsafe {
            let texts = pointers(&texts);
            let names = pointers(&names);
            let unit = c"kernel".as_ptr();
            let count = files.len() as c_int;
            (api.nvrtcCreateProgram)(&mut program, source.as_ptr(), unit, count, texts.as_ptr(), names.as_ptr());
            let status = (api.nvrtcCompileProgram)(program, options.len() as c_int, pointers(&options).as_ptr());
            let [log, image] =
                [(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog), (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)].map(
                    |(get_size, get)| {
                        let mut size = 0;
                        get_size(program, &mut size);
                        let mut bytes = vec![0; size];
                        if size > 0 {
                            get(program, bytes.as_mut_ptr());
                        }
                        bytes
                    },
                );
            (api.nvrtcDestroyProgram)(&mut program);
            (status, log, image)
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        if status == 0 {
            Ok(Compiled { image, log })
        } else {
            Err(failure(&format_args!("NVRTC error {status}\n{log}")))
        }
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
    let from_environment = |names: &[&str]| names.iter().filter_map(env::var_os).map(PathBuf::from).collect::<Vec<_>>();
    let mut toolkits = from_environment(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]);
    toolkits.push("/usr/local/cuda".into());
    let mut folders: Vec<_> =
        toolkits.iter().flat_map(|root| ["lib64", "lib", "bin"].map(|dir| root.join(dir))).collect();

    let mut pythons = from_environment(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    let path = env::var_os("PATH").unwrap_or_default();
    pythons
        .extend(env::split_paths(&path).filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.into())));
    pythons.extend(env::home_dir().map(|home| home.join(".local")));
    let versions = pythons.iter().filter_map(|prefix| prefix.join("lib").read_dir().ok()).flatten().flatten();
    for version in versions.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3")) {
        for packages in ["site-packages", "dist-packages"] {
            folders.extend(
                ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|dir| version.path().join(packages).join(dir)),
            );
        }
    }
    folders
}
