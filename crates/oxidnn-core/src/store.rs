//! A folder of checksummed files, each written by rename: kernels, tuning entries, cost tables and verdicts.
//!
//! A file is a magic line that ends in its format's version, the XXH3-128 of its contents (little-endian), then the
//! contents. A reader sees a whole file or none, whoever else writes or is killed, so there are no locks.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use xxhash_rust::xxh3::xxh3_128;

use crate::staged_file::{StagedFile, TEMPORARY_PREFIX};

/// Far above any real entry. A larger file is not ours, and is not read.
const LARGEST_FILE: u64 = 256 << 20;

static FIRST_LOSS: OnceLock<String> = OnceLock::new();

/// Why some kernel or tuning result of this process could not be stored, for callers whose whole purpose that is.
pub fn first_loss() -> Option<&'static str> {
    FIRST_LOSS.get().map(String::as_str)
}

/// The compiled kernels in a cache folder, for every architecture: their number and their bytes. Only folders whose names
/// start with one of the back ends' `prefixes` count.
pub fn kernel_usage(cache_dir: &Path, prefixes: &[&str]) -> io::Result<(usize, u64)> {
    let mut files = 0;
    let mut bytes = 0;
    for store in Store::all_kernels(cache_dir, prefixes)? {
        for name in store.names()? {
            files += 1;
            bytes += store.folder.join(name).metadata().map_or(0, |metadata| metadata.len());
        }
    }
    Ok((files, bytes))
}

/// Deletes the kernels, tuning entries, cost tables and verdicts in a cache folder, and nothing else: users point the cache
/// at folders that hold their own files, and `kernels` and `tuning` are common names. `prefixes` is as for [`kernel_usage`].
pub fn clear(cache_dir: &Path, prefixes: &[&str]) -> io::Result<()> {
    let mut had_kernels = false;
    for store in Store::all_kernels(cache_dir, prefixes)? {
        had_kernels |= store.clear()?;
    }
    if had_kernels {
        remove_if_empty(&cache_dir.join("kernels"));
    }
    Store::costs(cache_dir).clear()?;
    Store::verdicts(cache_dir).clear()?;
    Store::tuning(cache_dir).clear().map(drop)
}

fn remove_if_empty(folder: &Path) {
    // The system refuses a folder that holds anything, and a link to one.
    let _ = std::fs::remove_dir(folder);
}

/// The sorted names in a folder, or none if it does not exist.
fn list(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match folder.read_dir() {
        Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names = Vec::new();
    for entry in entries {
        names.extend(entry?.file_name().into_string());
    }
    names.sort();
    Ok(names)
}

/// An entry is named by a 128-bit digest. A kernel has its entry point and a dash in front of that.
fn is_entry_name(name: &str) -> bool {
    let digest = name.rsplit('-').next().unwrap_or(name);
    digest.len() == 32 && digest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) struct Store {
    folder: PathBuf,
    magic: &'static str,
}

impl Store {
    /// The compiled kernels for one architecture.
    pub fn kernels(cache_dir: &Path, arch: &str) -> Self {
        Self { folder: cache_dir.join("kernels").join(arch), magic: "oxidnn kernel 1\n" }
    }

    fn all_kernels(cache_dir: &Path, prefixes: &[&str]) -> io::Result<Vec<Self>> {
        let names = list(&cache_dir.join("kernels"))?;
        let ours = names.iter().filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        Ok(ours.map(|arch| Self::kernels(cache_dir, arch)).collect())
    }

    /// The tuning database's entries.
    pub fn tuning(cache_dir: &Path) -> Self {
        Self { folder: cache_dir.join("tuning"), magic: "oxidnn tuning 1\n" }
    }

    /// The calibrated cost tables.
    pub fn costs(cache_dir: &Path) -> Self {
        Self { folder: cache_dir.join("costs"), magic: "oxidnn costs 1\n" }
    }

    /// The verdicts of self-checks.
    pub fn verdicts(cache_dir: &Path) -> Self {
        Self { folder: cache_dir.join("verdicts"), magic: "oxidnn verdict 1\n" }
    }

    /// Whatever goes wrong is a miss.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        let path = self.folder.join(name);
        std::fs::metadata(&path).ok().filter(|metadata| metadata.is_file() && metadata.len() <= LARGEST_FILE)?;
        let file = std::fs::read(path).ok()?;
        let (checksum, contents) = file.strip_prefix(self.magic.as_bytes())?.split_first_chunk()?;
        (u128::from_le_bytes(*checksum) == xxh3_128(contents)).then(|| contents.to_vec())
    }

    /// Whether a file has that name. Reading it may still be a miss.
    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).is_file()
    }

    /// Every entry's name, sorted.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = list(&self.folder)?;
        names.retain(|name| is_entry_name(name));
        Ok(names)
    }

    /// Writes an entry, which readers see once it is committed.
    pub fn stage(&self, name: &str, contents: &[u8]) -> io::Result<StagedFile> {
        std::fs::create_dir_all(&self.folder)?;
        let checksum = xxh3_128(contents).to_le_bytes();
        StagedFile::disposable(&self.folder.join(name), &[self.magic.as_bytes(), &checksum, contents].concat())
    }

    /// For what can be worked out again: a failure is logged, and nothing more.
    pub fn offer(&self, name: &str, contents: &[u8]) {
        if let Err(error) = self.stage(name, contents).and_then(StagedFile::commit) {
            tracing::warn!(folder = %self.folder.display(), %error, "cannot write to the cache");
            FIRST_LOSS.get_or_init(|| format!("cannot write to {}: {error}", self.folder.display()));
        }
    }

    /// Whether a store wrote this file, as an entry or as scratch that a killed writer left behind. Both the name and the
    /// first bytes must say so: a user's copy of an entry has the bytes, and many programs name files by a digest.
    fn owns(&self, name: &str) -> io::Result<bool> {
        let path = self.folder.join(name);
        let is_scratch = name.starts_with(TEMPORARY_PREFIX) || name == ".writable";
        if !(is_entry_name(name) || is_scratch) || !path.symlink_metadata()?.is_file() {
            return Ok(false);
        }
        let mut head = Vec::new();
        File::open(path)?.take(self.magic.len() as u64).read_to_end(&mut head)?;
        // A crash can leave a file shorter than its first line.
        Ok(self.magic.as_bytes().starts_with(&head))
    }

    /// Deletes this store's own files, and says whether there were any.
    fn clear(&self) -> io::Result<bool> {
        let mut had_files = false;
        for name in list(&self.folder)? {
            let removal = || {
                let is_ours = self.owns(&name)?;
                if is_ours {
                    std::fs::remove_file(self.folder.join(&name))?;
                }
                Ok::<_, io::Error>(is_ours)
            };
            match removal() {
                // Another process renamed or deleted it meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => had_files |= removed?,
            }
        }
        if had_files {
            remove_if_empty(&self.folder);
        }
        Ok(had_files)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_a_miss_and_is_mended_by_the_next_write() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::kernels(root.path(), "sm_90a");
        assert_eq!(store.read("k"), None);
        store.offer("k", b"image");
        let whole = std::fs::read(store.folder.join("k")).unwrap();
        for at in 0..whole.len() {
            let mut garbled = whole.clone();
            garbled[at] ^= 1;
            for damaged in [&whole[..at], &garbled] {
                std::fs::write(store.folder.join("k"), damaged).unwrap();
                assert_eq!(store.read("k"), None);
            }
        }
        store.offer("k", b"image");
        assert_eq!(store.read("k").unwrap(), b"image");
    }

    #[test]
    fn an_unwritable_folder_is_a_miss() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        let store = Store::tuning(not_a_folder.path());
        store.offer("k", b"entry");
        assert_eq!((store.read("k"), store.names().unwrap()), (None, vec![]));
    }

    #[test]
    fn readers_see_whole_files_while_many_write() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::tuning(root.path());
        std::thread::scope(|scope| {
            for writer in 1..=8 {
                let store = &store;
                scope.spawn(move || {
                    for _ in 0..30 {
                        store.stage("k", &vec![writer; 1000 * usize::from(writer)]).unwrap().commit().unwrap();
                        let seen = store.read("k").unwrap();
                        assert_eq!(seen, vec![seen[0]; 1000 * usize::from(seen[0])]);
                    }
                });
            }
        });
        assert_eq!(list(&store.folder).unwrap(), ["k"]);
    }

    #[test]
    fn clearing_deletes_only_what_a_store_wrote() {
        let root = tempfile::tempdir().unwrap();
        let kernels = Store::kernels(root.path(), "sm_90a");
        let tuning = Store::tuning(root.path());
        let [entry, foreign] = ["a", "b"].map(|digit| digit.repeat(32));
        kernels.offer(&format!("igemm-{entry}"), b"image");
        tuning.offer(&entry, b"entry");
        std::mem::forget(tuning.stage(&entry, b"left by a killed writer").unwrap());
        std::fs::copy(tuning.folder.join(&entry), tuning.folder.join("backup")).unwrap();
        std::fs::write(tuning.folder.join(&foreign), "named by its MD5").unwrap();
        std::fs::write(root.path().join("kernels/mine.cu"), "").unwrap();
        assert_eq!(kernel_usage(root.path(), &["sm_"]).unwrap().0, 1);

        clear(root.path(), &["sm_"]).unwrap();
        assert_eq!(list(&root.path().join("kernels")).unwrap(), ["mine.cu"]);
        assert_eq!(list(&tuning.folder).unwrap(), ["backup", &foreign]);
    }
}
