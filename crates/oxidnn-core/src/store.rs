//! A folder of checksummed files, each written by rename: the kernel cache and the tuning database.
//!
//! A file is a magic line that ends in its format's version, the XXH3-128 of its contents (little-endian), then the
//! contents. A reader sees a whole file or none, whoever else writes or is killed, so there are no locks.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use xxhash_rust::xxh3::xxh3_128;

/// Far above any real entry. A larger file is not ours, and is not read.
const LARGEST_FILE: u64 = 256 << 20;

static FIRST_LOSS: OnceLock<String> = OnceLock::new();

/// Why some kernel or tuning result of this process could not be stored, for callers whose whole purpose that is.
pub fn first_loss() -> Option<&'static str> {
    FIRST_LOSS.get().map(String::as_str)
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

    /// The tuning database's entries.
    pub fn tuning(cache_dir: &Path) -> Self {
        Self { folder: cache_dir.join("tuning"), magic: "oxidnn tuning 1\n" }
    }

    /// Whatever goes wrong is a miss.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        let path = self.folder.join(name);
        std::fs::metadata(&path).ok().filter(|metadata| metadata.is_file() && metadata.len() <= LARGEST_FILE)?;
        let file = std::fs::read(path).ok()?;
        let (checksum, contents) = file.strip_prefix(self.magic.as_bytes())?.split_first_chunk()?;
        (u128::from_le_bytes(*checksum) == xxh3_128(contents)).then(|| contents.to_vec())
    }

    /// Every file's name, sorted. Those that a killed writer left behind are not among them.
    pub fn names(&self) -> Vec<String> {
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        replace(&self.folder.join(name), &[self.magic.as_bytes(), &xxh3_128(contents).to_le_bytes(), contents].concat())
    }

    /// For what can be worked out again: a failure is logged, and nothing more.
    pub fn offer(&self, name: &str, contents: &[u8]) {
        if let Err(error) = self.write(name, contents) {
            tracing::warn!(folder = %self.folder.display(), %error, "cannot write to the cache");
            FIRST_LOSS.get_or_init(|| format!("cannot write to {}: {error}", self.folder.display()));
        }
    }
}

/// Replaces a user's file with `contents`, or leaves it as it was. A link stays one, and so does a pipe or a device.
pub fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => replace(&path.canonicalize()?, contents),
        Ok(_) => std::fs::write(path, contents),
        Err(_) => replace(path, contents),
    }
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made as an ordinary file, not a private one, so that a cache can be shared.
    let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    file.write_all(contents)?;
    Ok(file.persist(path).map(drop)?)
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
        assert_eq!((store.read("k"), store.names()), (None, vec![]));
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
                        store.write("k", &vec![writer; 1000 * usize::from(writer)]).unwrap();
                        let seen = store.read("k").unwrap();
                        assert_eq!(seen, vec![seen[0]; 1000 * usize::from(seen[0])]);
                    }
                });
            }
        });
        assert_eq!(store.names(), ["k"]);
    }
}
