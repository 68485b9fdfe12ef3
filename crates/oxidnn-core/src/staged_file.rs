//! Atomic file writes: the contents go to a temporary file, which is then renamed to its destination.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

/// How the name of a temporary file starts.
pub(crate) const TEMPORARY_PREFIX: &str = ".tmp";

/// Linux follows as many links in a path.
const MOST_LINKS: usize = 40;

/// A file that is written whole, but not yet in place. Dropping it deletes it, and leaves the destination as it was.
pub struct StagedFile {
    temporary: TempPath,
    destination: PathBuf,
}

impl StagedFile {
    /// For a user's file. A link to it stays a link, its permissions carry over, and a read-only one is refused. The
    /// contents reach the disk first, so that a power cut cannot leave an empty file in place of the old one.
    pub fn new(path: &Path, contents: &[u8]) -> io::Result<Self> {
        let destination = follow_links(path)?;
        let mut file = temporary_beside(&destination)?;
        if let Ok(old) = destination.metadata() {
            if old.permissions().readonly() {
                return Err(io::Error::new(ErrorKind::PermissionDenied, "the file is read-only"));
            }
            // Some file systems have no permissions to set.
            let _ = file.as_file().set_permissions(old.permissions());
        }
        file.as_file_mut().write_all(contents)?;
        file.as_file().sync_all()?;
        Ok(Self { temporary: file.into_temp_path(), destination })
    }

    /// For a file of the cache, which has a checksum and can be made again.
    pub(crate) fn disposable(path: &Path, contents: &[u8]) -> io::Result<Self> {
        let mut file = temporary_beside(path)?;
        file.as_file_mut().write_all(contents)?;
        Ok(Self { temporary: file.into_temp_path(), destination: path.to_owned() })
    }

    /// Puts the file in place.
    pub fn commit(self) -> io::Result<()> {
        Ok(self.temporary.persist(self.destination)?)
    }

    /// Puts the file under another path in the same file system.
    pub fn commit_as(self, path: &Path) -> io::Result<()> {
        Ok(self.temporary.persist(path)?)
    }
}

/// Where a path leads. Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made as an ordinary file, not a private one, so that a cache can be shared.
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).make_in(folder, |path| File::create_new(path))
}
