//! Dumps (`-o 1`): `dump_NAME.bin` in the current folder, all of a command's or none.
//!
//! A dump is raw elements, so nothing in it says who wrote it, and MIOpenDriver uses the same names. A manifest beside
//! the dumps lists the digests of ours, and only those are ever replaced.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::Path;

use oxidnn_core::staged_file::StagedFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::output::{Format, is_same_file};
use crate::{Failure, Result};

/// [`MANIFEST_HEADER`], and then a line with each dump's name and digest.
const MANIFEST_PATH: &str = ".oxidnn-dumps";
const MANIFEST_HEADER: &str = "oxidnn dumps 1\n";
const MANIFEST: Format =
    Format { name: "oxidnn's list of dumps", recognises: |head| head.starts_with(MANIFEST_HEADER) };

/// A command's dumps, written but not yet in place: by file name, each with its digest.
#[derive(Default)]
pub struct Dumps(BTreeMap<String, (StagedFile, String)>);

impl Dumps {
    pub fn stage(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = format!("dump_{name}.bin");
        let staged = StagedFile::new(path.as_ref(), bytes).map_err(Failure::writing(path.as_ref()))?;
        self.0.insert(path, (staged, format!("{:032x}", xxh3_128(bytes))));
        Ok(())
    }

    /// Puts the dumps in place, and returns their names. `inputs` are the command's data files. Where the dumps of a run
    /// that has not `passed` would replace others, they are named `dump_NAME.failed.bin`.
    pub fn commit(self, inputs: &[&Path], passed: bool) -> Result<Vec<String>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let mut manifest = read_manifest()?;
        let goes_beside = !passed && self.0.keys().any(|path| Path::new(path).exists());
        let final_name = |path: &str| if goes_beside { path.replace(".bin", ".failed.bin") } else { path.to_owned() };

        for (path, (_, digest)) in &self.0 {
            let path = final_name(path);
            let old = digest_of(path.as_ref()).map_err(Failure::writing(path.as_ref()))?;
            if let Some(old) = old.filter(|old| old != digest) {
                let refuse =
                    |why| Failure::Usage(format!("no dumps are written, since {path} {why}; move it away first"));
                if inputs.iter().any(|input| is_same_file(input, path.as_ref())) {
                    return Err(refuse("is an input of this command"));
                }
                if manifest.get(&path) != Some(&old) {
                    return Err(refuse("exists and is not a dump that oxidnn wrote here"));
                }
            }
            manifest.insert(path, digest.clone());
        }

        let lines: String = manifest.iter().map(|(path, digest)| format!("{path} {digest}\n")).collect();
        MANIFEST.write(MANIFEST_PATH.as_ref(), &format!("{MANIFEST_HEADER}{lines}"))?;
        let mut written = Vec::new();
        for (path, (staged, _)) in self.0 {
            let path = final_name(&path);
            let committed = if goes_beside { staged.commit_as(path.as_ref()) } else { staged.commit() };
            committed.map_err(Failure::writing(path.as_ref()))?;
            written.push(path);
        }
        Ok(written)
    }
}

fn read_manifest() -> Result<BTreeMap<String, String>> {
    let path = Path::new(MANIFEST_PATH);
    if MANIFEST.check(path)?.is_none() {
        return Ok(BTreeMap::new());
    }
    let text = std::fs::read_to_string(path).map_err(Failure::reading(path))?;
    let entries = text.lines().skip(1).filter_map(|line| line.split_once(' '));
    Ok(entries.map(|(name, digest)| (name.to_owned(), digest.to_owned())).collect())
}

/// The digest of a file, if there is one.
fn digest_of(path: &Path) -> io::Result<Option<String>> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(metadata) if !metadata.is_file() => return Err(io::Error::other("it is not a regular file")),
        metadata => metadata?,
    };
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = Xxh3::new();
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(Some(format!("{:032x}", hasher.digest128())));
        }
        hasher.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
}
