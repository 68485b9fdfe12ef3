//! Finding hiprtc, and telling its release. It needs no GPU.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use oxidnn_core::{Result, unavailable};
use oxidnn_vendor::{Library, Rtc};

use crate::rocm::{COMPILER, Release};

/// `hiprtcVersion` gives the same answer in every release, so the preprocessor is asked. The error ends the run early.
const RELEASE_PROBE: &str = "\
#define QUOTE(text) #text
#define TEXT(macro) QUOTE(macro)
#pragma message(\"release=\" TEXT(HIP_VERSION_MAJOR) \".\" TEXT(HIP_VERSION_MINOR) \";\")
#error
";

/// A loaded compiler.
pub struct Hiprtc {
    pub(crate) rtc: Rtc,
    path: PathBuf,
    release: OnceLock<Option<Release>>,
}

impl Hiprtc {
    /// The compiler of this process.
    pub fn find() -> Result<&'static Self> {
        static FOUND: OnceLock<Hiprtc> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found);
        }
        let found =
            COMPILER.open(Self::open).map_err(|why| unavailable("hiprtc, which compiles AMD's kernels,", why))?;
        Ok(FOUND.get_or_init(|| found))
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: hiprtc may be loaded at any time, and its calls are NVRTC's.
        let rtc = unsafe { Rtc::bind(Library::open(path)?, "hiprtc", "Code")? };
        Ok(Self { rtc, path: path.into(), release: OnceLock::new() })
    }

    /// The release of HIP that it belongs to, if it tells. The first call takes as long as compiling an empty kernel.
    pub(crate) fn release(&self) -> Option<Release> {
        *self.release.get_or_init(|| {
            let log = self.rtc.compile_source(RELEASE_PROBE, &[], &["--offload-arch=gfx90a"]).err().unwrap_or_default();
            let parse = |text: &str| {
                let (major, minor) = text.split_once(';')?.0.split_once('.')?;
                Some(Release(major.parse().ok()?, minor.parse().ok()?))
            };
            log.split("release=").find_map(parse)
        })
    }
}

impl fmt::Display for Hiprtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let release = self.release().map_or("of an unknown release".into(), |release| release.to_string());
        write!(f, "hiprtc {release} ({})", self.path.display())
    }
}
