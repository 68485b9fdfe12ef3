//! Writing a report or an export to a path that the user named, without destroying anything else.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use oxidnn_core::staged_file::StagedFile;

use crate::{Failure, Result, text};

/// Enough to recognise any of our files.
const HEAD_BYTES: u64 = 1024;

/// A kind of file that the command writes.
pub struct Format {
    /// For messages, with its article.
    pub name: &'static str,
    /// Whether a file that starts with this text is one.
    pub recognises: fn(&str) -> bool,
}

impl Format {
    /// Fails unless `path` can be written, and holds nothing or an earlier file of this format. Returns the start of
    /// that file.
    pub fn check(&self, path: &Path) -> Result<Option<String>> {
        if is_stream(path) {
            return Ok(None);
        }
        let earlier = head(path).map_err(Failure::writing(path))?;
        if earlier.as_deref().is_some_and(|head| !(self.recognises)(head)) {
            return Err(Failure::Usage(format!(
                "{} exists and is not {}, so it is left alone; name another file, or delete it first",
                path.display(),
                self.name
            )));
        }
        StagedFile::new(path, &[]).map_err(Failure::writing(path))?;
        Ok(earlier)
    }

    /// Writes the whole file, or leaves `path` as it was.
    pub fn write(&self, path: &Path, contents: &str) -> Result<()> {
        self.check(path)?;
        let written = match is_stream(path) {
            true => std::fs::write(path, contents),
            false => StagedFile::new(path, contents.as_bytes()).and_then(StagedFile::commit),
        };
        written.map_err(Failure::writing(path))
    }
}

/// Whether two paths lead to one existing file.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Whether the path is a pipe or a device, which is written to and not replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// The start of a file, unless it is absent or empty (as `mktemp` leaves it).
fn head(path: &Path) -> io::Result<Option<String>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let head = io::read_to_string(text::decoded(file.take(HEAD_BYTES)))?;
    Ok(Some(head).filter(|head| !head.is_empty()))
}
